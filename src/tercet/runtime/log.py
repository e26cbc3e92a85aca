"""What a run shows: the terminal, `metrics.jsonl`, `samples.jsonl` and TensorBoard. Only the main rank writes."""

import io
import itertools
import json
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from torch.utils.tensorboard import SummaryWriter

from tercet.config.errors import UsageError
from tercet.runtime import ranks
from tercet.runtime.dashboard import DASHBOARDS
from tercet.runtime.failures import explained
from tercet.runtime.health import Health
from tercet.runtime.results import Results, read_results
from tercet.runtime.text import dispensable, number, printable
from tercet.runtime.verdict import best_actor_lines, verdict_of

Metrics = dict[str, torch.Tensor | float]

HEADLINE = ("train/loss", "reward/mean", "kl/sequence", "rollout/answer_length", "perf/tokens_per_second")
HELD_OUT = tuple(f"eval/{name}" for name in "loss perplexity accuracy margin reward answer_length judge kl".split())
SAMPLES_IN_TENSORBOARD = 8


def say(topic: str, text: str) -> None:
    """One line of the plan."""
    if ranks.is_main():
        print(f"{topic:<10}{text}", flush=True)


@contextmanager
def timed(metrics: Metrics, name: str) -> Iterator[None]:
    """Adds the block's seconds, with the device's queued work, to `perf/NAME_seconds`."""
    start, key = time.perf_counter(), f"perf/{name}_seconds"
    with explained(name):
        yield
    if ranks.device().type == "cuda":
        torch.cuda.synchronize()
    metrics[key] = metrics.get(key, 0.0) + time.perf_counter() - start


class RunLog(ExitStack):
    def __init__(self, folder: Path, steps: int, tensorboard: bool, start: int = 0) -> None:
        """`folder` holds the run's config.yaml. What was logged after step `start`, if that is not 0, is dropped."""
        super().__init__()
        self.start = start
        self.folder, self.steps, self.wants_tensorboard = folder, steps, tensorboard
        self.writers: list[SummaryWriter] = []
        self.bar: Progress | None = None
        self.started = time.monotonic()

    def __enter__(self) -> Self:
        if not ranks.is_main():
            return self
        if self.start:
            for name in ("metrics.jsonl", "samples.jsonl"):
                self._cut_back(self.folder / name)
        results = read_results(self.folder)
        self.health = Health(results)
        for warning in self.health.warnings.values():  # of an earlier try
            say("warning", warning)
        self.push(self._conclude)
        self._open_tensorboard(results)
        if sys.stdout.isatty():
            columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
            self.bar = self.enter_context(Progress(*columns, console=Console(soft_wrap=True)))
            self.bar.add_task(f"step {self.start}/{self.steps}", total=self.steps, completed=self.start)
        return self

    def scalars(self, step: int, metrics: Mapping[str, torch.Tensor | float]) -> None:
        """Call once per step."""
        if not ranks.is_main():
            return
        values = {name: float(value) for name, value in metrics.items()}
        values["perf/peak_memory_gib"] = ranks.peak_memory() / 2**30
        self._append("metrics.jsonl", [{"step": step, **values}])
        for writer, (name, value) in itertools.product(self.writers, values.items()):
            writer.add_scalar(name, value, step)
        self._show(step, values)
        for warning in self.health.observe({"step": step, **values}):
            say("warning", warning)

    def samples(self, step: int, rows: list[dict[str, Any]]) -> None:
        """Held-out answers, each with a `prompt`, an `answer` and a `score`."""
        if not ranks.is_main():
            return
        self._append("samples.jsonl", [{"step": step, **row} for row in rows])
        shown = [
            f"prompt: {printable(row['prompt'])}\nanswer: {printable(row['answer'])}\nscore:  {row['score']:.3f}"
            for row in rows[:SAMPLES_IN_TENSORBOARD]
        ]
        for writer in self.writers:
            # TensorBoard renders Markdown, and leaves an indented block as it is.
            writer.add_text("eval/samples", textwrap.indent("\n\n".join(shown), "    "), step)

    def flush(self) -> None:
        for writer in self.writers:
            writer.flush()

    def _open_tensorboard(self, results: Results) -> None:
        folders, elsewhere = [self.folder.resolve() / "tensorboard"], results.flags.get("tensorboard_path")
        if not self.wants_tensorboard:
            if elsewhere:
                say("no effect", "--tensorboard_path: TensorBoard is off")
            return
        if elsewhere:
            folders.append(Path(elsewhere).resolve() / self.folder.resolve().name)
            try:
                folders[-1].mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folders[-1]).close()
            except OSError as error:
                message = f"Cannot write to --tensorboard_path {elsewhere}: {error.strerror}. Choose another folder."
                raise UsageError(message) from error
        layout = {
            section: {title: ["Multiline", [f"^{name}$" for name in names]] for title, names in charts.items()}
            for section, charts in DASHBOARDS[results.kind].items()
        }
        for folder in dict.fromkeys(folders):
            # TensorBoard hides what the folder already holds from this step on: an earlier try's, or run's.
            purge = self.start + 1 if self.start else 0
            self.writers.append(self.enter_context(SummaryWriter(folder, "", purge, flush_secs=10)))
            self.writers[-1].add_custom_scalars(layout)

    def _conclude(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            return
        with dispensable("the verdict"):
            verdict = verdict_of(read_results(self.folder))
            say("verdict", verdict.headline)
            for line in verdict.details + verdict.warnings + best_actor_lines(self.folder):
                say("", line)

    def _cut_back(self, path: Path) -> None:
        with path.open("ab+") if path.exists() else io.BytesIO() as file:
            file.seek(0)
            kept = itertools.takewhile(
                lambda line: line.endswith(b"\n") and json.loads(line)["step"] <= self.start, file
            )
            file.truncate(sum(map(len, kept)))

    def _append(self, name: str, rows: list[dict[str, Any]]) -> None:
        with (self.folder / name).open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def _show(self, step: int, values: dict[str, float]) -> None:
        if step == 0:
            self.started = time.monotonic()
        else:
            left = timedelta(
                seconds=round((time.monotonic() - self.started) / (step - self.start) * (self.steps - step))
            )
            line = f"step {step}/{self.steps}  {left} left  {_listed(values, HEADLINE)}"
            if self.bar:
                self.bar.update(self.bar.task_ids[0], completed=step, description=line)
            else:
                print(line, flush=True)
        if held_out := _listed(values, HELD_OUT):
            print(f"step {step} held out:  {held_out}", flush=True)


def _listed(values: dict[str, float], names: tuple[str, ...]) -> str:
    return "  ".join(f"{name} {number(values[name], 4)}" for name in names if name in values)
