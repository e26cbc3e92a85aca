"""Checks a whole pipeline before any of its models exists.

Each step makes its usual dry run. In place of the model that it would write, it leaves the next a stand-in: a folder
with the config, the tokenizer and the `tercet.json` that the real one will have, and no weights.
"""

import tempfile
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tercet.config.errors import NothingToDo, UsageError
from tercet.config.pipeline import SECTIONS, PipelineConfig
from tercet.config.supervised import SupervisedConfig
from tercet.models.loading import open_checkpoint
from tercet.models.memory import Role
from tercet.runtime.log import say
from tercet.stages import reward, sft
from tercet.stages.common.prepare import prepare
from tercet.stages.rlhf import loop
from tercet.tools import compare


def check(config: PipelineConfig) -> None:
    for flag in config.not_in_step_3:
        say("shared", f"{flag} goes to steps 1 and 2 alone. Step 3 has actor_{flag} and critic_{flag}")
    stand_ins: dict[Path, str] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in SECTIONS:
            say("checking", name)
            step = _with_stand_ins(config.step(name), stand_ins)
            try:
                with suppress(NothingToDo):
                    _check(name, step, stand_ins, Path(scratch, name))
            except UsageError as error:
                message = str(error).replace(scratch, config.output_dir)
                raise UsageError(f"In {name}: {message}") from error


def _check(name: str, step: Any, stand_ins: dict[Path, str], scratch: Path) -> None:
    folder = Path(step.output_dir).resolve()
    if name == "compare":
        compare.plan(step)
    elif name == "rlhf":
        stand_ins[folder / "actor"] = step.actor_model_name_or_path
        loop.run(replace(step, dry_run=True))
    else:
        _write_stand_in(step, scratch)  # a finished step ends here, and its real model serves
        stand_ins[folder] = str(scratch)
        (sft if name == "sft" else reward).run(replace(step, dry_run=True))


def _write_stand_in(step: SupervisedConfig, folder: Path) -> None:
    checkpoint, is_scorer = open_checkpoint(step.model_name_or_path, step.tokenizer_name_or_path), step.number == 2
    checkpoint.require_scorer() if is_scorer else checkpoint.require_language_model()
    role = Role("model", checkpoint, is_scorer=is_scorer)
    run = prepare(step.fitted_to(checkpoint.context), [role])
    checkpoint.config.architectures = [type(role.skeleton).__name__]
    if is_scorer:
        checkpoint.config.num_labels = 1
    checkpoint.config.save_pretrained(folder)
    run.template.tokenizer.save_pretrained(folder)
    run.manifest.write(folder)


def _with_stand_ins(step: Any, stand_ins: dict[Path, str]) -> Any:
    def swapped(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(swapped, value))
        return value and stand_ins.get(Path(value).resolve(), value)

    names = [field.name for field in fields(step) if field.name.endswith("model_name_or_path")]
    return replace(step, **{name: swapped(getattr(step, name)) for name in names})
