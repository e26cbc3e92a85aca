"""The loss on preference pairs, which the reward model and DPO share."""

import torch
import torch.nn.functional as F


def pair_metrics(
    scores: torch.Tensor, pairs: int, margin: float = 0.0, centering: float = 0.0
) -> dict[str, torch.Tensor]:
    """`scores` alternates chosen and rejected. The results are its part of the means over `pairs` pairs."""
    chosen, rejected = scores[0::2], scores[1::2]
    losses = -F.logsigmoid(chosen - rejected - margin) + centering * (chosen + rejected).square()
    return {
        "loss": losses.sum() / pairs,
        "accuracy": (chosen > rejected).sum() / pairs,
        "margin": (chosen - rejected).sum() / pairs,
    }
