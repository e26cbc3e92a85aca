"""The loop of steps 1 and 2, and of DPO."""

from collections.abc import Callable, Sequence
from typing import Any

from tercet.data.packing import Row, token_count
from tercet.runtime.log import Metrics, RunLog, say, timed
from tercet.stages.common.passes import Objective, update
from tercet.stages.common.progress import remaining_steps
from tercet.stages.common.run import Run


def plan_steps(run: Run[Any], rows: int) -> int:
    config, (size,) = run.config, run.start.global_batch
    steps = run.length(rows, size)
    arithmetic = (
        f"{config.per_device_train_batch_size} x {config.gradient_accumulation_steps} x {run.start.batch_ranks}"
    )
    say("batch", f"{size} rows per step = {arithmetic} (per device x accumulation x ranks)")
    say("length", f"{steps:,} steps, {_total_rows(run, rows) / rows:.3g} passes over the rows")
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

    def held_out() -> Metrics:
        seconds: Metrics = {}
        with timed(seconds, "evaluation"):
            results = {f"eval/{name}": value for name, value in evaluate().items()}
        return results | seconds if results else {}

    if not run.start.step:
        log.scalars(0, held_out())
    (size,), total = run.start.global_batch, _total_rows(run, len(rows))
    for step, indices in remaining_steps(run, log, {"model": engine}, len(rows), size, total):
        batch = [rows[index] for index in indices]
        metrics: Metrics = {}
        with timed(metrics, "step"):
            result = update(engine, [(batch, objective(batch))], run.budget, "model")
        metrics |= {f"train/{name}": value for name, value in result.items()}
        metrics["perf/tokens_per_second"] = token_count(batch) / metrics["perf/step_seconds"]
        log.scalars(step, metrics | held_out() if run.config.evaluates_at(step, log.steps) else metrics)


def _total_rows(run: Run[Any], rows: int) -> int:
    if run.config.max_steps:
        return run.start.rows + (run.config.max_steps - run.start.step) * run.start.global_batch[0]
    return run.config.num_train_epochs * rows
