"""The loss on preference pairs, which the reward model and DPO share."""

import torch
import torch.nn.functional as F

# Two lengths match if they differ by at most this share of the longer.
MATCHED_LENGTH = 0.1
CALIBRATION_BINS = 5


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


def pair_checks(scores: torch.Tensor, lengths: torch.Tensor) -> dict[str, torch.Tensor]:
    """Whether scores say more than lengths do, and are as sure as they are right. Both alternate as above."""
    scores, lengths = scores.double().view(-1, 2), lengths.double().view(-1, 2)
    margins, extra = scores[:, 0] - scores[:, 1], lengths[:, 0] - lengths[:, 1]
    right, matched = (margins > 0).double(), extra.abs() <= MATCHED_LENGTH * lengths.amax(1)
    checks = {"longer_wins": (extra.sign().mean() + 1) / 2, "matched_pairs": matched.sum()}
    if matched.any():
        checks["matched_accuracy"] = right[matched].mean()
    # Only differences within a pair are trained. With each pair taken in both orders, their means are 0.
    if margins.any() and extra.any():
        checks["length_correlation"] = margins @ extra / (margins.norm() * extra.norm())
    sure = margins.abs().sigmoid()
    bins = ((2 * sure - 1) * CALIBRATION_BINS).long().clamp(0, CALIBRATION_BINS - 1)
    # A tie is 50% sure, and as good as a coin.
    gaps = sure.new_zeros(CALIBRATION_BINS).index_add(0, bins, sure - (margins.sign() + 1) / 2)
    return checks | {"confidence": sure.mean(), "calibration_error": gaps.abs().sum() / len(sure)}
