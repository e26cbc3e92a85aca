"""PPO's losses, one value per token. The caller weights and sums them."""

import torch

from tercet.algorithms.masked import cleared

MAX_LOG_RATIO = 20.0


def policy_loss(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    mask: torch.Tensor,
    clip_low: float,
    clip_high: float,
    dual_clip: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The clipped surrogate, and which tokens the clip has taken the gradient from."""
    ratio = cleared(logprobs - old_logprobs, mask).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    advantages = cleared(advantages, mask)
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    loss = torch.maximum(free, clipped)
    return torch.where(advantages < 0, torch.minimum(loss, -dual_clip * advantages), loss), clipped > free


def value_loss(
    values: torch.Tensor, old_values: torch.Tensor, returns: torch.Tensor, mask: torch.Tensor, clip: float
) -> torch.Tensor:
    values, old_values, returns = (cleared(x, mask) for x in (values, old_values, returns))
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())
