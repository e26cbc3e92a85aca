"""Reward functions: the user's own, and the built-in checkers."""

import importlib.util
import itertools
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tercet.config.errors import UsageError, first_line
from tercet.data.layouts import Example
from tercet.runtime import ranks
from tercet.stages.rlhf import checkers

BUILT_IN = {"numeric": checkers.numeric, "math_verify": checkers.math_verify}


@dataclass(frozen=True)
class RewardFunction:
    name: str
    """As the user gave it."""
    function: Callable[[list[str], list[str], list[dict[str, Any]]], Any]

    def score(self, examples: list[Example]) -> torch.Tensor:
        """[rows]. Each rank scores its part, and a fault on one stops all."""
        outcome: list[float] | UsageError
        try:
            outcome = self._checked(mine) if (mine := examples[ranks.my_part(len(examples))]) else []
        except UsageError as error:
            outcome = error
        scores = []
        for part in ranks.gathered(outcome):
            if isinstance(part, UsageError):
                raise part
            scores += part
        return torch.tensor(scores, device=ranks.device())

    def check_rows(self, examples: Iterable[Example]) -> None:
        """A built-in checker tries every row, so that a bad ground truth cannot stop the run midway."""
        stream = (replace(example, chosen="") for example in examples)
        while self.name in BUILT_IN and (chunk := list(itertools.islice(stream, 10_000))):
            self.score(chunk)

    def _checked(self, examples: list[Example]) -> list[float]:
        where = examples[0].place if len(examples) == 1 else f"the {len(examples)} answers from {examples[0].place} on"
        prompts, answers = [e.last_question for e in examples], [e.chosen or "" for e in examples]
        try:
            returned = self.function(prompts, answers, [dict(example.row) for example in examples])
            if isinstance(returned, Mapping | Set | str):
                raise TypeError(f"it returned a {type(returned).__name__}, not a list")
            scores = list(returned)
        except (Exception, SystemExit) as error:
            for example in examples if len(examples) > 1 else ():
                self._checked([example])  # names the row, if one alone is to blame
            raise UsageError(f"The reward function {self.name} failed on {where}: {_described(error)}.") from error
        if len(scores) != len(examples):
            raise UsageError(
                f"The reward function {self.name} returned {len(scores)} scores for {where}. Return one per answer."
            )
        for example, score in zip(examples, scores, strict=True):
            if not _is_number(score):
                raise UsageError(
                    f"The reward function {self.name} returned {score!r} for {example.place}. Return a finite number."
                )
        return [float(score) for score in scores]


def load_function(name: str) -> RewardFunction:
    if name == "math_verify" and not importlib.util.find_spec("math_verify"):
        raise UsageError("math_verify needs the math-verify package. In Tercet's folder, run: pip install '.[math]'")
    if name in BUILT_IN:
        return RewardFunction(name, BUILT_IN[name])
    file, _, attribute = name.rpartition(":")
    path = Path(file).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"reward_fn_{path.stem}", path)
    if not path.is_file() or not spec or not spec.loader:
        raise UsageError(f"There is no reward function {name}. Give FILE.py:NAME, or {' or '.join(BUILT_IN)}.")
    sys.path.append(str(path.parent))  # it may import its neighbours, as a script could
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UsageError(f"Cannot import the reward function {name}: {_described(error)}.") from error
    if not callable(function := getattr(module, attribute, None)):
        raise UsageError(f"{file} has no function {attribute}. Define {attribute}(prompts, answers, rows) in it.")
    return RewardFunction(name, function)


def _is_number(score: Any) -> bool:
    try:
        return math.isfinite(score)
    except (TypeError, ValueError):
        return False


def _described(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {first_line(error)} ({Path(frame.filename).name}, line {frame.lineno})"
