"""A sequence classifier that is no decoder, such as BERT, used as a reward model."""

from typing import Any

import torch

from tercet.runtime import ranks


class PairClassifier:
    """Reads a prompt and an answer as a text pair, through the model's stock forward pass."""

    def __init__(self, model: Any, tokenizer: Any, context: int, label: int) -> None:
        self.model, self.tokenizer, self.label = model.requires_grad_(False).eval(), tokenizer, label
        self.limit = min(context, tokenizer.model_max_length, 2**20)

    @torch.no_grad()
    def score(self, prompts: list[str], answers: list[str], budget: int) -> tuple[torch.Tensor, int]:
        """[rows] of the label's logits, on every rank, and how many inputs were cut to fit."""
        lengths = [len(ids) for ids in self.tokenizer(prompts, answers)["input_ids"]]
        waiting = sorted(range(len(prompts)), key=lambda row: -lengths[row])[ranks.rank() :: ranks.count()]
        scores = torch.zeros(len(prompts), device=self.model.device)
        while waiting:
            size = max(1, budget // min(lengths[waiting[0]], self.limit))
            rows, waiting = waiting[:size], waiting[size:]
            texts = ([side[row] for row in rows] for side in (prompts, answers))
            inputs = self.tokenizer(*texts, padding=True, truncation=True, max_length=self.limit, return_tensors="pt")
            scores[rows] = self.model(**inputs.to(scores.device)).logits[:, self.label].float()
        return ranks.total(scores), sum(length > self.limit for length in lengths)
