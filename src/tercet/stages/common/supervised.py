"""The loop of steps 1 and 2, and of DPO."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tercet.config.supervised import SupervisedConfig
from tercet.data.order import batches
from tercet.data.packing import Row, token_count
from tercet.runtime import ranks
from tercet.runtime.log import Metrics, RunLog, say, timed
from tercet.stages.common.passes import Objective, update
from tercet.stages.common.run import Run


def plan_steps(config: SupervisedConfig, rows: int) -> int:
    size, total = _sizes(config, rows)
    steps = math.ceil(total / size)
    arithmetic = f"{config.per_device_train_batch_size} x {config.gradient_accumulation_steps} x {ranks.count()}"
    say("batch", f"{size} rows per step = {arithmetic} (per device x accumulation x ranks)")
    say("length", f"{steps:,} steps, {total / rows:.3g} passes over the rows")
    return steps


def fit(
    run: Run[Any],
    engine: Any,
    log: RunLog,
    rows: Sequence[Row],
    objective: Callable[[list[Row]], Objective],
    evaluate: Callable[[], Metrics],
) -> None:
    """`objective` is given all the rows of a step, since it normalises over them."""
    size, total = _sizes(run.config, len(rows))

    def held_out() -> Metrics:
        return {f"eval/{name}": value for name, value in evaluate().items()}

    log.scalars(0, held_out())
    for step, indices in enumerate(batches(len(rows), size, run.config.seed, total), 1):
        batch = [rows[index] for index in indices]
        metrics: Metrics = {}
        with timed(metrics, "step"):
            result = update(engine, [(batch, objective(batch))], run.budget, "model")
        metrics |= {f"train/{name}": value for name, value in result.items()}
        metrics["perf/tokens_per_second"] = token_count(batch) / metrics["perf/step_seconds"]
        log.scalars(step, metrics | held_out() if run.config.evaluates_at(step, log.steps) else metrics)


def _sizes(config: SupervisedConfig, rows: int) -> tuple[int, int]:
    """Rows in a step, and in the whole run."""
    size = config.per_device_train_batch_size * config.gradient_accumulation_steps * ranks.count()
    return size, config.max_steps * size if config.max_steps else config.num_train_epochs * rows
