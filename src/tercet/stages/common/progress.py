"""Counts a run's steps off, resuming before the first and saving between them."""

import signal
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tercet.config.errors import Stopped
from tercet.data.order import batches
from tercet.data.packing import Tokens
from tercet.runtime import checkpoints, ranks
from tercet.runtime.ema import Ema
from tercet.runtime.engine_state import EngineState
from tercet.runtime.log import RunLog, say
from tercet.runtime.stopping import StopRequest
from tercet.stages.common.passes import update
from tercet.stages.common.run import Run


def remaining_steps(
    run: Run[Any], log: RunLog, engines: dict[str, Any], rows: int, size: int, total: int, ema: Ema | None = None
) -> Iterator[tuple[int, list[int]]]:
    """Each step's number and its `size` indices among `rows`, until `total` are taken.

    A checkpoint holds the engines, the average of the first one's weights, and `run.start.values` as they then are.
    """
    config, saved = run.config, run.start
    models = {name: (EngineState(engine), None if n else ema) for n, (name, engine) in enumerate(engines.items())}
    if saved.step:
        for name, engine in engines.items():
            _take_empty_step(engine, name)
        checkpoints.restore(run.folder, saved, models)
    stop, saved_at, has_saved = log.enter_context(StopRequest()), time.monotonic(), bool(saved.step)

    for step, indices in enumerate(batches(rows, size, config.seed, total, saved.rows), saved.step + 1):
        yield step, indices
        saved = replace(saved, step=step, rows=saved.rows + len(indices))
        is_due = bool(config.save_minutes) and time.monotonic() - saved_at >= 60 * config.save_minutes
        wishes = ranks.gathered((stop.number, is_due))
        number = max(number for number, _ in wishes) if step < log.steps else 0
        # A run that has saved before also saves its end, from which it can be made longer.
        is_planned = config.save_interval and step % config.save_interval == 0
        is_end = step == log.steps and (has_saved or config.save_interval)
        if number or is_planned or is_end or any(due for _, due in wishes):
            log.flush()
            checkpoints.save(run.folder, saved, models, config.save_total_limit)
            saved_at, has_saved = time.monotonic(), True
            say("saved", f"a checkpoint of step {step}")
        if number:
            name = signal.Signals(number).name
            raise Stopped(f"Stopped by {name} after step {step}. The same command resumes from there.", number)


def _take_empty_step(engine: Any, name: str) -> None:
    """Makes the optimizer build the state that the checkpoint then fills."""

    def objective(_: list[int], batch: Any) -> dict[str, torch.Tensor]:
        return {"loss": 0 * engine(batch).sum()}

    update(engine, [([(Tokens(np.arange(2), np.arange(1)),)], objective)], 2, name)
