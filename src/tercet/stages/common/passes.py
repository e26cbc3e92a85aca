"""Runs a model over rows, in micro-batches that are shared out among the ranks.

Every rank holds all rows and gets the whole result, so neither the token budget nor the number of ranks
changes it.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tercet.config.errors import RunError
from tercet.data.packing import PackedBatch, Row, deal, pack, read_count
from tercet.models.packed import Reader
from tercet.runtime import ranks

Objective = Callable[[list[int], PackedBatch], dict[str, torch.Tensor]]
"""From a micro-batch and its rows' indices to its part of the step's `loss`, and of any other sums."""


@torch.no_grad()
def infer(model: Reader, rows: Sequence[Row], budget: int) -> torch.Tensor:
    """[reads]: the model's outputs, in the order of the rows."""
    counts = [read_count(row) for row in rows]
    starts = [0, *itertools.accumulate(counts)]
    outputs = torch.zeros(starts[-1], device=ranks.device())
    for indices in _my_micro_batches(model, rows, budget):
        if not indices:
            if model.is_sharded:  # the other ranks need this one's slices of the weights
                model(pack(rows[:1], outputs.device))
            continue
        places = torch.cat([torch.arange(starts[index], starts[index + 1]) for index in indices])
        outputs[places.to(outputs.device, non_blocking=True)] = model(
            pack([rows[index] for index in indices], outputs.device)
        )
    return ranks.total(outputs)


def update(engine: Any, terms: Sequence[tuple[Sequence[Row], Objective]], budget: int, name: str) -> dict[str, float]:
    """One optimizer step on the sum of the terms' losses, each over its own rows.

    Returns the objectives' sums, the gradient's norm before clipping, and the learning rate.
    """
    sums: dict[str, torch.Tensor] = {}
    for rows, objective in terms:
        for indices in _my_micro_batches(engine.module, rows, budget):
            # ZeRO needs as many backward passes from a rank that has run out of rows, so it repeats one at weight 0.
            weight, indices = (1.0, indices) if indices else (0.0, [0])
            parts = objective(indices, pack([rows[index] for index in indices], ranks.device()))
            # DeepSpeed averages the ranks' gradients, and these parts are to be added.
            engine.backward(parts["loss"] * (weight * ranks.count()), scale_wrt_gas=False)
            sums |= {key: sums.get(key, 0.0) + weight * part.detach() for key, part in parts.items()}
    learning_rate = engine.get_lr()[0]
    engine.step()
    result = dict(zip(sums, ranks.total(torch.stack(list(sums.values()))).tolist(), strict=True))
    result["learning_rate"] = learning_rate
    if engine.fp16_enabled():  # an overflow is how it finds its loss scale, and the step is then skipped
        result["skipped_steps"] = engine.skipped_steps
    if engine.was_step_applied() or not engine.fp16_enabled():
        result["grad_norm"] = float(engine.get_global_grad_norm() or 0.0) if engine.was_step_applied() else math.inf
    # ZeRO reports a norm that is not finite as -1.
    if not math.isfinite(result["loss"]) or not 0 <= result.get("grad_norm", 0) < math.inf:
        raise RunError(
            f"The {name}'s loss or gradient is not finite in update {engine.global_steps}. Lower its learning rate."
        )
    return result


def _my_micro_batches(model: Reader, rows: Sequence[Row], budget: int) -> list[list[int]]:
    everyone = deal(rows, not model.packed, budget, ranks.count())
    return everyone[ranks.rank() :: ranks.count()]
