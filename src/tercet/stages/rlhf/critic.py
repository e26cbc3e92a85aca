"""The critic: its values, and its updates."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from deepspeed import DeepSpeedEngine

from tercet.algorithms import advantages
from tercet.algorithms.losses import value_loss
from tercet.algorithms.masked import padded
from tercet.data.packing import PackedBatch
from tercet.data.template import Template
from tercet.runtime import ranks
from tercet.runtime.engine_state import EngineState
from tercet.stages.common.passes import update
from tercet.stages.rlhf.actor import Rollout

Targets = Callable[[list[int], torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
"""From rows of the rollout and their current values to their old values and their returns."""


@dataclass(frozen=True)
class Critic:
    engine: DeepSpeedEngine
    template: Template
    clip: float
    budget: int

    def standardise(self, mean: float, std: float, weight: float = 1.0) -> None:
        """Makes the output weight * (head - mean) / std, as the scores are."""
        scorer = self.engine.module
        EngineState(self.engine).set("model.score.weight", {"weight": scorer.copy_of_head() * (weight / std)})
        scorer.offset = weight * mean / std

    def update(
        self, rollout: Rollout, minibatch: list[int], values: torch.Tensor, returns: torch.Tensor
    ) -> dict[str, float]:
        return self._update(rollout, minibatch, lambda rows, _: (values[rows], returns[rows]))

    def update_once(self, rollout: Rollout, inputs: advantages.Inputs) -> tuple[torch.Tensor, dict[str, float]]:
        """A rollout's only update. It also returns the values from before it, which saves a pass for them."""
        # The last column counts visits: a rank that has run out of rows repeats one.
        seen = torch.zeros(len(rollout.rows), rollout.mask.shape[1] + 1, device=rollout.mask.device)

        def targets(rows: list[int], values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            seen[rows, :-1], seen[rows, -1] = values, 1
            own = {name: getattr(inputs, name)[rows] for name in ("scores", "penalties", "mask")}
            return values, advantages.returns(replace(inputs, values=values, **own))

        metrics = self._update(rollout, list(range(len(rollout.rows))), targets)
        ranks.total(seen)
        return seen[:, :-1] / seen[:, -1:], metrics

    def _update(self, rollout: Rollout, minibatch: list[int], targets: Targets) -> dict[str, float]:
        tokens = rollout.mask[minibatch].sum()

        def objective(indices: list[int], batch: PackedBatch) -> dict[str, torch.Tensor]:
            rows = [minibatch[index] for index in indices]
            values = padded(self.engine(batch), rollout.mask[rows])
            loss = value_loss(values, *targets(rows, values.detach()), rollout.mask[rows], self.clip)
            return {"loss": loss.sum() / tokens}

        result = update(self.engine, [([rollout.rows[row] for row in minibatch], objective)], self.budget, "critic")
        return {f"critic/{name}": value for name, value in result.items()}
