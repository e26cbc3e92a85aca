"""Scores answers."""

from dataclasses import dataclass, replace

import torch

from tercet.config.errors import RunError
from tercet.data.layouts import Example
from tercet.data.tokens import Encoder
from tercet.models.packed import Scorer
from tercet.stages.common.passes import infer

# A spread below this share of the mean is rounding, and dividing by it would make rewards out of noise.
MIN_RELATIVE_STD = 1e-5


@dataclass(frozen=True)
class RewardModel:
    """Reads answers as text, through step 2's encoder, so that both steps give the same text the same score."""

    scorer: Scorer
    encoder: Encoder
    budget: int
    mean: float = 0.0
    std: float = 1.0

    def score(self, examples: list[Example]) -> torch.Tensor:
        """[rows]: the raw score of each example's `chosen`."""
        scores = infer(self.scorer, self.encoder.encode_all(Encoder.scored, examples), self.budget)
        if not scores.isfinite().all():
            raise RunError("The reward model gave a score that is not finite. Check its weights, or use --dtype fp32.")
        return scores

    def calibrated(self, examples: list[Example]) -> "RewardModel":
        """With the mean and spread of these answers' scores, which then stay fixed."""
        scores = self.score(examples)
        mean, std = float(scores.mean()), float(scores.std())
        return replace(self, mean=mean, std=std if std > MIN_RELATIVE_STD * abs(mean) else 1.0)

    def standardised(self, scores: torch.Tensor) -> torch.Tensor:
        return (scores - self.mean) / self.std
