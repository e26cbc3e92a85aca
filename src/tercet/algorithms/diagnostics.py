"""Measures of a rollout that show when training is going wrong. None is trained on."""

from collections import Counter
from collections.abc import Hashable, Sequence

import torch

from tercet.algorithms.masked import masked_mean

PHRASE = 4


def explained_variance(values: torch.Tensor, returns: torch.Tensor, mask: torch.Tensor) -> torch.Tensor | None:
    """1 for a perfect critic, and 0 for one that knows only the mean. None if the returns do not vary."""
    error, whole = (masked_mean((x - masked_mean(x, mask)).square(), mask) for x in (returns - values, returns))
    return 1 - error / whole if whole > 1e-12 else None


def repetition(answers: Sequence[list[int]]) -> float:
    """The share of all phrases of 4 tokens that have come before in the same answer."""
    phrases = repeated = 0
    for tokens in answers:
        own = list(zip(*(tokens[start:] for start in range(PHRASE)), strict=False))
        phrases, repeated = phrases + len(own), repeated + len(own) - len(set(own))
    return repeated / max(phrases, 1)


def same_answer_share(prompts: Sequence[Hashable], answers: Sequence[Hashable]) -> float | None:
    """How often two answers to different prompts are the same. None if there is only one prompt."""

    def equal_pairs(items: Sequence[Hashable]) -> int:
        return sum(count * count for count in Counter(items).values())

    pairs = len(prompts) ** 2 - equal_pairs(prompts)
    return (equal_pairs(answers) - equal_pairs(list(zip(prompts, answers, strict=True)))) / pairs if pairs else None
