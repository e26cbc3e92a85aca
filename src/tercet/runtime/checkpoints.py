"""`checkpoints/step_N/`: `state.json`, and each trained parameter's whole fp32 state in safetensors files."""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from tercet.config.errors import RunError, UsageError, first_line
from tercet.runtime import ranks, shards
from tercet.runtime.ema import Ema
from tercet.runtime.engine_state import EngineState
from tercet.runtime.log import say
from tercet.runtime.manifest import read_versioned

FOLDER = "checkpoints"
FORMAT_VERSION = 1
WEIGHTS_PER_FILE = 2**27

Models = dict[str, tuple[EngineState, Ema | None]]


@dataclass(frozen=True, kw_only=True)
class Saved:
    """`state.json`. Random numbers need no state, since all are drawn from the seed and the step."""

    identity: dict[str, Any]
    """The flags, and hashes of the inputs, that may not change between tries."""
    global_batch: list[int]
    batch_ranks: int
    """The number of ranks at which the batch flags give that batch."""
    dtype: str
    step: int = 0
    rows: int = 0
    """Taken from the data so far."""
    values: dict[str, Any] = field(default_factory=dict)
    """The step's own, such as the KL coefficient."""
    counters: dict[str, Any] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)
    """The CRC-32 of each."""


def newest(run_folder: Path) -> Saved | None:
    """The newest whole checkpoint, or None if the run has none. The ranks share the checking out."""
    folders = _folders(run_folder)
    if any(names != [path.name for path in folders] for names in ranks.gathered([path.name for path in folders])):
        raise UsageError(f"The ranks see different checkpoints in {run_folder}. Use a disk that all nodes share.")
    damaged: list[Path] = []
    for folder in reversed(folders):
        saved = _checked(folder)
        if ranks.smallest(saved is not None):
            for name in damaged:
                say("warning", f"{name} is cut off or damaged, and is passed over")
            return saved
        damaged.append(folder)
    if damaged:
        raise UsageError(
            f"{damaged[0]} is cut off or damaged, and there is no whole checkpoint before it. "
            f"Restore it, or delete {run_folder / FOLDER} to start again."
        )
    return None


def _checked(folder: Path) -> Saved | None:
    try:
        saved = Saved(**read_versioned(folder / "state.json", FORMAT_VERSION))
        mine = list(saved.files)[ranks.rank() :: ranks.count()]
        return saved if all(_checksum(folder / name) == saved.files[name] for name in mine) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def save(run_folder: Path, saved: Saved, models: Models, keep: int) -> None:
    """The folder gets its name only when all of it is on disk. The ranks write its files side by side."""
    target = run_folder / FOLDER / f"step_{saved.step}"
    partial_folder = target.with_name("partial")
    _together(target, partial(_begin, partial_folder) if ranks.is_main() else None)
    files = list(_files(models))
    checksums: dict[str, int] = {}
    for first in range(0, len(files), ranks.count()):
        write = None
        for owner, (file, model, names) in enumerate(files[first : first + ranks.count()]):
            tensors = {}
            for name in names:
                state, ema = models[model]
                for kind, tensor in (state.get(name) | ({"ema": ema.get(name)} if ema else {})).items():
                    if owner == ranks.rank():
                        tensors[f"{name}/{kind}"] = tensor.to("cpu", copy=True).contiguous()
            if owner == ranks.rank():
                write = partial(_write, tensors, partial_folder / file, checksums)
        _together(target, write)
    saved = replace(saved, files={name: value for part in ranks.gathered(checksums) for name, value in part.items()})
    saved = replace(saved, counters={model: state.counters() for model, (state, _) in models.items()})
    _together(target, partial(_finish, partial_folder, target, saved, keep) if ranks.is_main() else None)


def restore(run_folder: Path, saved: Saved, models: Models) -> None:
    """Each engine must have taken a step, so that Adam's moments exist."""
    folder = run_folder / FOLDER / f"step_{saved.step}"
    for model, (state, ema) in models.items():
        with ExitStack() as stack:
            paths = (folder / file for file in saved.files if file.startswith(f"{model}-"))
            stored: dict[str, dict[str, Any]] = {}
            for file in (stack.enter_context(safe_open(path, "pt")) for path in paths):
                for key in file.keys():  # noqa: SIM118
                    name, _, kind = key.rpartition("/")
                    stored.setdefault(name, {})[kind] = file
            shapes = {name: files["weight"].get_slice(f"{name}/weight").get_shape() for name, files in stored.items()}
            if shapes != {name: list(shards.shape(parameter)) for name, parameter in state.parameters.items()}:
                raise UsageError(
                    f"{folder} holds other weights than this {model} has. Put its flags back as they were."
                )
            for name in state.parameters:
                tensors = {kind: file.get_tensor(f"{name}/{kind}") for kind, file in stored[name].items()}
                state.set(name, tensors)
                if ema:
                    ema.set(name, tensors.get("ema", tensors["weight"]))
        state.set_counters(saved.counters[model])


def _folders(run_folder: Path) -> list[Path]:
    found = [path for path in (run_folder / FOLDER).glob("step_*") if path.name[5:].isdigit()]
    return sorted(found, key=lambda path: int(path.name[5:]))


def _files(models: Models) -> Iterator[tuple[str, str, list[str]]]:
    """Each file's name, its model, and its parameters."""
    for model, (state, _) in models.items():
        groups: dict[int, list[str]] = {}
        before = 0
        for name, parameter in state.parameters.items():
            groups.setdefault(before // WEIGHTS_PER_FILE, []).append(name)
            before += shards.shape(parameter).numel()
        yield from ((f"{model}-{n:05}.safetensors", model, names) for n, names in enumerate(groups.values()))


def _together(target: Path, action: Callable[[], None] | None) -> None:
    """Waits for every rank's action, and fails on all if it fails on one."""
    fault = None
    try:
        if action:
            action()
    except (OSError, SafetensorError) as error:
        fault = first_line(error)
    if fault := next(filter(None, ranks.gathered(fault)), None):
        shutil.rmtree(target.with_name("partial"), ignore_errors=True)
        raise RunError(
            f"Cannot save {target}: {fault}. Earlier checkpoints are intact. Make room, on a disk that all nodes "
            "share, and run the same command again."
        )


def _begin(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def _write(tensors: dict[str, torch.Tensor], path: Path, checksums: dict[str, int]) -> None:
    save_file(tensors, path)
    _sync(path)
    checksums[path.name] = _checksum(path)


def _finish(folder: Path, target: Path, saved: Saved, keep: int) -> None:
    (folder / "state.json").write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(saved)}, indent=2) + "\n")
    _sync(folder / "state.json")
    older = [path for path in _folders(target.parents[1]) if int(path.name[5:]) < saved.step]
    for damaged in set(_folders(target.parents[1])) - set(older):  # or the run would have resumed from them
        shutil.rmtree(damaged)
    folder.rename(target)
    _sync(target.parent)
    for path in older[: max(0, len(older) + 1 - keep)]:
        shutil.rmtree(path.rename(folder))  # under a name that no run resumes from


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
