"""The actor answers prompts, in the three forms that the rest of the step needs: tensors, rows and text."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch

from tercet.algorithms.masked import length_mask, padded
from tercet.data.layouts import Example
from tercet.data.packing import Row
from tercet.data.template import Template
from tercet.data.tokens import Question
from tercet.models.packed import Reader
from tercet.rollout.engine import Generator, with_answer
from tercet.rollout.sampling import Sampling, Watch
from tercet.stages.common.passes import infer

Engine = TypeVar("Engine", bound=Generator)


@dataclass(frozen=True)
class Rollout:
    rows: list[Row]
    """Each prompt with its answer."""
    examples: list[Example]
    """The same as text, with the answer as `chosen`."""
    mask: torch.Tensor
    """[rows, longest answer]. The stop token is part of an answer."""
    finished: torch.Tensor
    """[rows]: false where the length limit cut the answer."""
    sampler_logprobs: torch.Tensor | None

    def read_by(self, model: Reader, budget: int) -> torch.Tensor:
        """[rows, longest answer]: a policy's log-prob of each answer token, or a critic's value before it."""
        return padded(infer(model, self.rows, budget), self.mask)


@dataclass(frozen=True)
class Actor(Generic[Engine]):
    engine: Engine
    template: Template
    sampling: Sampling
    budget: int

    def answer(self, questions: list[Question], seed: list[int], watch: Watch | None = None) -> Rollout:
        prompts = [question.tokens for question in questions]
        answers = self.engine.generate(prompts, self.sampling, seed, self.budget, watch)
        rows: list[Row] = []
        examples, finished = [], []
        for question, tokens, length in zip(questions, answers.tokens.cpu(), answers.lengths.tolist(), strict=True):
            rows.append((with_answer(question.tokens, tokens[:length].numpy()),))
            finished.append(int(tokens[length - 1]) in self.sampling.stop_tokens)
            text = self.text(question, tokens[:length].tolist())
            examples.append(replace(question.example, chosen=text, rejected=None))
        mask = length_mask(answers.lengths, int(answers.lengths.max()))
        logprobs = None if answers.logprobs is None else answers.logprobs[:, : mask.shape[1]]
        return Rollout(rows, examples, mask, torch.tensor(finished, device=mask.device), logprobs)

    def text(self, question: Question, answer: list[int]) -> str:
        """Of an answer or the start of one, without its stop token."""
        answer = answer[:-1] if answer[-1] in self.sampling.stop_tokens else answer
        # Decoded alone, an answer loses its leading space under some tokenizers.
        before = question.tokens[-4:].tolist()
        text = self.template.decode(before + answer).removeprefix(self.template.decode(before))
        # In a turn, that space is the template's.
        return text if isinstance(self.template.prompt(question.example), str) else text.removeprefix(" ")
