"""From scores to advantages."""

import torch

from tercet.algorithms.masked import cleared, length_mask


def token_rewards(scores: torch.Tensor, penalties: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Each row's score, of [rows], on its last answer token, less each token's penalty."""
    is_last = mask & ~length_mask(mask.sum(1) - 1, mask.shape[1])
    return cleared(scores[:, None], is_last) - cleared(penalties, mask)


def gae(rewards: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, gamma: float, lam: float) -> torch.Tensor:
    """Generalised advantage estimation. A token's value is that of the text before it, and 0 after the last."""
    values = cleared(values, mask)
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    return discounted_sums(cleared(rewards, mask) + gamma * next_values - values, gamma * lam)


def discounted_sums(x: torch.Tensor, discount: float) -> torch.Tensor:
    """out[t] = x[t] + discount * out[t + 1], in log2(tokens) passes, each of which doubles the span summed."""
    span = 1
    while span < x.shape[1]:
        x = x + discount**span * torch.nn.functional.pad(x[:, span:], (0, span))
        span *= 2
    return x
