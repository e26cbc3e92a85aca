"""From scores to advantages, looked up by name."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from tercet.algorithms.masked import cleared, length_mask, whitened


@dataclass(frozen=True)
class Inputs:
    """A whole rollout, in which the answers to one prompt are neighbours."""

    scores: torch.Tensor
    """[rows]"""
    penalties: torch.Tensor
    """Each token's KL term, if that goes in the reward."""
    mask: torch.Tensor
    group: int
    gamma: float
    gae_lambda: float
    values: torch.Tensor | None = None

    @property
    def rewards(self) -> torch.Tensor:
        """Each row's score on its last answer token, less each token's penalty."""
        is_last = self.mask & ~length_mask(self.mask.sum(1) - 1, self.mask.shape[1])
        return cleared(self.scores[:, None], is_last) - cleared(self.penalties, self.mask)

    @property
    def centred(self) -> torch.Tensor:
        """[groups, group]: each score less its group's mean."""
        groups = self.scores.view(-1, self.group)
        groups = groups - groups[:, :1]  # so that equal scores give exactly 0, however their mean would round
        return groups - groups.mean(1, keepdim=True)

    def on_tokens(self, per_row: torch.Tensor) -> torch.Tensor:
        return cleared(per_row.reshape(-1, 1), self.mask)


@dataclass(frozen=True)
class Advantage:
    function: Callable[[Inputs], torch.Tensor]
    reads: tuple[str, ...] = ()
    """Which of gamma and gae_lambda it uses."""
    needs_critic: bool = False
    needs_groups: bool = False
    """If so, it compares scores alone, and the KL term goes in the loss."""
    aggregation: str = "token-mean"


def gae(x: Inputs) -> torch.Tensor:
    """Before whitening. A token's value is that of the text before it, and 0 after the last."""
    assert x.values is not None
    values = cleared(x.values, x.mask)
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    return discounted_sums(x.rewards + x.gamma * next_values - values, x.gamma * x.gae_lambda)


def grpo(x: Inputs) -> torch.Tensor:
    return x.on_tokens(x.centred / (x.centred.std(1, keepdim=True) + 1e-6))


def dr_grpo(x: Inputs) -> torch.Tensor:
    return x.on_tokens(x.centred)


def rloo(x: Inputs) -> torch.Tensor:
    return x.on_tokens(x.centred * x.group / (x.group - 1))


def reinforce_pp(x: Inputs) -> torch.Tensor:
    rewards = replace(x, scores=x.centred.flatten()).rewards if x.group > 1 else x.rewards
    return whitened(discounted_sums(rewards, x.gamma), x.mask)


ADVANTAGES = {
    "gae": Advantage(lambda x: whitened(gae(x), x.mask), ("gamma", "gae_lambda"), needs_critic=True),
    "grpo": Advantage(grpo, needs_groups=True),
    "dr_grpo": Advantage(dr_grpo, needs_groups=True, aggregation="seq-mean-token-sum-norm"),
    "rloo": Advantage(rloo, needs_groups=True),
    "reinforce_pp": Advantage(reinforce_pp, ("gamma",)),
}


def returns(x: Inputs) -> torch.Tensor:
    """What the critic learns to predict. A row's returns depend on that row alone."""
    assert x.values is not None
    return gae(x) + cleared(x.values, x.mask)


def discounted_sums(x: torch.Tensor, discount: float) -> torch.Tensor:
    """out[t] = x[t] + discount * out[t + 1], in log2(tokens) passes, each of which doubles the span summed."""
    span = 1
    while span < x.shape[1]:
        x = x + discount**span * torch.nn.functional.pad(x[:, span:], (0, span))
        span *= 2
    return x
