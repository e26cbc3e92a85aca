"""Policy losses, looked up by name, and the value loss. Each gives one value per token; the caller weights them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from tercet.algorithms.kl import MAX_LOG_RATIO
from tercet.algorithms.masked import cleared, row_mean


@dataclass(frozen=True)
class Settings:
    """Named as their flags are."""

    clip_ratio_low: float
    clip_ratio_high: float
    dual_clip: float
    cov_share: float
    clip_cov_low: float
    clip_cov_high: float
    kl_cov_coef: float


@dataclass(frozen=True)
class Inputs:
    logprobs: torch.Tensor
    old_logprobs: torch.Tensor
    advantages: torch.Tensor
    mask: torch.Tensor
    marked: torch.Tensor
    """The tokens that the loss's selector has picked, if it has one."""
    settings: Settings

    @property
    def log_ratio(self) -> torch.Tensor:
        return (self.logprobs - self.old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)

    def clip(self, ratio: torch.Tensor) -> torch.Tensor:
        return ratio.clamp(1 - self.settings.clip_ratio_low, 1 + self.settings.clip_ratio_high)


Outputs = tuple[torch.Tensor, torch.Tensor]
"""Each token's loss, and whether a clip has acted on it."""
Selector = Callable[[torch.Tensor, Settings, torch.Generator], torch.Tensor]
"""From the covariances of all of a minibatch's tokens, [tokens], to the indices of those to mark."""
CLIPS = ("clip_ratio_low", "clip_ratio_high")


@dataclass(frozen=True)
class PolicyLoss:
    function: Callable[[Inputs], Outputs]
    reads: tuple[str, ...] = CLIPS
    """The settings that it uses. The run names any other that is given."""
    clip_ratio_low: float = 0.2
    clip_ratio_high: float = 0.2
    aggregation: str | None = None
    """None leaves the default to the advantage."""
    selector: Selector | None = None
    whole_sequences: bool = False
    """Whether a sequence is one term, which then has one importance weight."""
    on_policy_only: bool = False
    needs_trainers_logprobs: bool = False

    def __call__(self, x: Inputs, importance: torch.Tensor | None = None) -> Outputs:
        """The one place where padding is cleared and importance weights are applied, so no loss can forget to."""
        clean = {name: cleared(getattr(x, name), x.mask) for name in ("logprobs", "old_logprobs", "advantages")}
        loss, clipped = self.function(replace(x, **clean))  # type: ignore[arg-type]
        if importance is not None:
            weights = row_mean(importance.log(), x.mask).exp() if self.whole_sequences else importance
            loss = loss * cleared(weights.detach(), x.mask)
        return cleared(loss, x.mask), clipped & x.mask


def _surrogate(x: Inputs, ratio: torch.Tensor) -> Outputs:
    free, clipped = -x.advantages * ratio, -x.advantages * x.clip(ratio)
    return torch.maximum(free, clipped), clipped > free


def vanilla(x: Inputs) -> Outputs:
    loss, clipped = _surrogate(x, x.log_ratio.exp())
    return torch.where(x.advantages < 0, torch.minimum(loss, -x.settings.dual_clip * x.advantages), loss), clipped


def gspo(x: Inputs) -> Outputs:
    """The value of the whole sequence's ratio, with the gradient of each token's own."""
    log_ratio = row_mean(x.log_ratio, x.mask).detach() + (x.logprobs - x.logprobs.detach())
    return _surrogate(x, log_ratio.clamp(max=10).exp())


def gpg(x: Inputs) -> Outputs:
    return -x.advantages * x.logprobs, torch.zeros_like(x.mask)


def clip_cov(x: Inputs) -> Outputs:
    loss, clipped = _surrogate(x, x.log_ratio.exp())
    return cleared(loss, ~x.marked), clipped | x.marked


def kl_cov(x: Inputs) -> Outputs:
    penalty = x.settings.kl_cov_coef * cleared(x.log_ratio.abs(), x.marked)
    return -x.advantages * x.log_ratio.exp() + penalty, torch.zeros_like(x.mask)


def geo_mean(x: Inputs) -> Outputs:
    log_ratio = x.log_ratio
    below, above = log_ratio.clamp(max=x.settings.clip_ratio_high), log_ratio.clamp(min=-x.settings.clip_ratio_low)
    limited = cleared(torch.where(x.advantages > 0, below, above), x.advantages != 0)
    loss = -row_mean(x.advantages, x.mask) * row_mean(limited, x.mask).exp()
    return loss.expand_as(log_ratio), (limited != log_ratio) & (x.advantages != 0)


def cispo(x: Inputs) -> Outputs:
    ratio = x.log_ratio.detach().exp()
    return -x.clip(ratio) * x.advantages * x.logprobs, x.clip(ratio) != ratio


def _drawn_from_band(covariances: torch.Tensor, settings: Settings, random: torch.Generator) -> torch.Tensor:
    band = ((settings.clip_cov_low < covariances) & (covariances < settings.clip_cov_high)).nonzero()[:, 0]
    return band[torch.randperm(len(band), generator=random)[: _marked_count(covariances, settings)]]


def _largest(covariances: torch.Tensor, settings: Settings, _: torch.Generator) -> torch.Tensor:
    return covariances.topk(_marked_count(covariances, settings)).indices


def _marked_count(covariances: torch.Tensor, settings: Settings) -> int:
    return max(1, int(settings.cov_share * len(covariances)))


LOSSES = {
    "vanilla": PolicyLoss(vanilla, (*CLIPS, "dual_clip")),
    "gspo": PolicyLoss(gspo, CLIPS, 3e-4, 4e-4, "seq-mean-token-mean", needs_trainers_logprobs=True),
    "gpg": PolicyLoss(gpg, (), on_policy_only=True),
    "clip_cov": PolicyLoss(clip_cov, (*CLIPS, "cov_share", "clip_cov_low", "clip_cov_high"), selector=_drawn_from_band),
    "kl_cov": PolicyLoss(kl_cov, ("cov_share", "kl_cov_coef"), selector=_largest),
    "geo_mean": PolicyLoss(geo_mean, CLIPS, 0.4, 0.4, "seq-mean-token-mean", whole_sequences=True),
    "cispo": PolicyLoss(cispo, CLIPS, clip_ratio_low=1.0),
}


def mark(
    selector: Selector,
    logprobs: torch.Tensor,
    advantages: torch.Tensor,
    mask: torch.Tensor,
    settings: Settings,
    seed: int,
) -> torch.Tensor:
    """Marks tokens by the covariance of advantage and log-prob. Give it a whole minibatch, of all ranks."""
    a, b = advantages[mask], logprobs[mask]
    marked = torch.zeros_like(a, dtype=torch.bool)
    marked[selector((a - a.mean()) * (b - b.mean()), settings, torch.Generator().manual_seed(seed))] = True
    return torch.zeros_like(mask).masked_scatter(mask, marked)


def value_loss(
    values: torch.Tensor, old_values: torch.Tensor, returns: torch.Tensor, mask: torch.Tensor, clip: float
) -> torch.Tensor:
    values, old_values, returns = (cleared(x, mask) for x in (values, old_values, returns))
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())
