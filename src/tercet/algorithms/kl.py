"""The KL to another policy, estimated on sampled tokens, and its price."""

from collections.abc import Callable

import torch

MAX_LOG_RATIO = 20.0

# Of x, the sampling policy's log-prob minus the other's.
ESTIMATORS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "k1": lambda x: x,
    "k2": lambda x: x.square() / 2,
    "k3": lambda x: torch.expm1(-x.clamp(min=-MAX_LOG_RATIO)) + x.clamp(min=-MAX_LOG_RATIO),
}


def adapted_coef(coef: float, kl: float, target: float, sequences: int, horizon: int) -> float:
    """The price after a rollout whose KL per sequence was `kl`."""
    return coef * (1 + min(max(kl / target - 1, -0.2), 0.2) * min(sequences / horizon, 1))
