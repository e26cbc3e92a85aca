"""What each token's loss is multiplied by."""

from collections.abc import Callable

import torch

from tercet.algorithms.masked import cleared

# From a whole minibatch's mask, as 0.0 and 1.0, and the answer limit, to weights whose sum with the losses is the
# step's loss. Known before the update, they make the gradient the same for any split over micro-batches and ranks.
AGGREGATIONS: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "token-mean": lambda mask, _: mask / mask.sum(),
    "seq-mean-token-sum": lambda mask, _: mask / len(mask),
    "seq-mean-token-mean": lambda mask, _: mask / mask.sum(1, keepdim=True) / len(mask),
    "seq-mean-token-sum-norm": lambda mask, limit: mask / (len(mask) * limit),
}


def importance_weights(
    old_logprobs: torch.Tensor, sampler_logprobs: torch.Tensor, mask: torch.Tensor, mode: str, floor: float, cap: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Truncated importance weights for the gap between sampler and trainer, and which of them were truncated."""
    gap = cleared(old_logprobs - sampler_logprobs, mask).detach()
    ratio = (gap.sum(1, keepdim=True).expand_as(gap) if mode == "sequence" else gap).exp()
    if mode == "mask":
        truncated = (ratio < floor) | (ratio > cap)
        return cleared(ratio, mask & ~truncated), truncated & mask
    return cleared(ratio.clamp(max=cap), mask), (ratio > cap) & mask
