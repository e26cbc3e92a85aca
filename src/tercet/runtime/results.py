"""Reads back what a run has logged, whether it has finished, has died or is still going. No torch."""

import functools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tercet.config.errors import UsageError, first_line
from tercet.runtime.manifest import FILE_NAME

LOCK = ".tercet.lock"
REPORT = "report.html"
BEST, PARTIAL_BEST, BEST_RECORD = "actor_best", "actor_best.partial", "best.json"
TITLES = {
    "sft": "Step 1: supervised fine-tuning",
    "reward": "Step 2: reward model",
    "dpo": "Direct preference optimisation",
    "rlhf": "Step 3: reinforcement learning",
}
# config.yaml holds flags alone, so a step is known by one that only it has.
OWN_FLAGS = {"actor_model_name_or_path": "rlhf", "centering_coef": "reward", "beta": "dpo"}

Record = dict[str, Any]


@dataclass(frozen=True)
class Results:
    folder: Path
    flags: Record
    metrics: list[Record]
    samples: list[Record]

    @property
    def kind(self) -> str:
        return next((kind for flag, kind in OWN_FLAGS.items() if flag in self.flags), "sft")

    @property
    def last_step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    @property
    def is_finished(self) -> bool:
        return (self.folder / FILE_NAME).exists() and not is_left_unfinished(self.folder)

    @property
    def evaluations(self) -> list[Record]:
        return [row for row in self.metrics if any(name.startswith("eval/") for name in row)]

    def series(self, y: str, x: str = "step") -> list[tuple[float, float]]:
        """The finite points."""
        points = ((row[x], row[y]) for row in self.metrics if x in row and y in row)
        return [point for point in points if all(map(math.isfinite, point))]

    def answers(self) -> list[tuple[Record, Record]]:
        """Each held-out prompt's answer in the first evaluation and in the last. Empty before there are two."""
        steps = [row["step"] for row in self.evaluations]
        if len(steps) < 2:
            return []
        before, after = ([row for row in self.samples if row["step"] == step] for step in (steps[0], steps[-1]))
        return [(old, new) for old, new in zip(before, after, strict=False) if old["prompt"] == new["prompt"]]


def is_left_unfinished(folder: Path) -> bool:
    """The lock file is empty unless a run is in the folder, or has died there."""
    return (folder / LOCK).exists() and (folder / LOCK).stat().st_size > 0


def is_run(folder: Path) -> bool:
    return (folder / "config.yaml").is_file() and any((folder / name).exists() for name in (LOCK, "metrics.jsonl"))


def read_results(folder: Path) -> Results:
    try:
        flags = dict(_parsed((folder / "config.yaml").read_text()))
        return Results(folder, flags, _records(folder / "metrics.jsonl"), _records(folder / "samples.jsonl"))
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read the logs in {folder}: {first_line(error)}. Restore them.") from error


def read_best(folder: Path) -> Record | None:
    """The `step`, the `metric` and the `score` of the run's actor_best/."""
    path = folder / BEST / BEST_RECORD
    return json.loads(path.read_bytes()) if path.exists() else None


_parsed = functools.lru_cache(maxsize=1)(yaml.safe_load)  # a run's end reads it for each model card


def _records(path: Path) -> list[Record]:
    # What follows the last line break is a line that is being written, or was cut off.
    records = [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
    if not all(isinstance(record, dict) and "step" in record for record in records):
        raise ValueError(f"a line of {path.name} has no step")
    return records
