"""Claims a run's output folder without losing anything that is in it."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO

import yaml

from tercet.config.base import StepConfig
from tercet.config.errors import UsageError
from tercet.runtime import ranks
from tercet.runtime.checkpoints import FOLDER as CHECKPOINTS
from tercet.runtime.log import say
from tercet.runtime.manifest import FILE_NAME, read_manifest
from tercet.runtime.results import BEST, LOCK, PARTIAL_BEST, REPORT, is_left_unfinished

ROLE_FOLDERS = ("actor", "critic", "actor_ema")
MODEL_FILES = (FILE_NAME, "config.json", "model.safetensors", *ROLE_FOLDERS)
# What a resumed run keeps, and a new one starts without.
LOG_FILES = (
    "config.yaml",
    "metrics.jsonl",
    "samples.jsonl",
    "tensorboard",
    REPORT,
    CHECKPOINTS,
    BEST,
    PARTIAL_BEST,
)
# The logs and checkpoints of a run that is being overwritten. They stay until the new model is saved.
PREVIOUS = ".previous_logs"


def holds_finished_run(folder: Path) -> bool:
    has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("actor/*.safetensors"))
    return has_weights and (folder / FILE_NAME).exists() and not (folder / PREVIOUS).exists()


def is_finished(config: StepConfig, fingerprint: str) -> bool:
    """Whether this very run has already ended in its folder."""
    folder = Path(config.output_dir)
    manifest = read_manifest(folder) if holds_finished_run(folder) and not config.overwrite_output_dir else None
    return manifest is not None and manifest.fingerprint == fingerprint


@contextmanager
def claim(config: StepConfig, fingerprint: str, start: int) -> Iterator[None]:
    """Holds the folder for this process, and writes `config.yaml`. An old model stays until the new one is saved."""
    folder = Path(config.output_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / LOCK).open("a")
    except OSError as error:
        raise UsageError(f"Cannot write to --output_dir {folder}: {error.strerror}. Choose another folder.") from error
    with lock:
        _take(lock, folder)
        previous = folder / PREVIOUS
        if not previous.exists() and ((folder / FILE_NAME).exists() or (_has_checkpoints(folder) and not start)):
            previous.mkdir()  # for a finished run that is made longer it stays empty, and marks that as unfinished
            if not start:
                _move_logs(folder, previous)
        if not start:
            _remove_logs(folder)
        print("unfinished", file=lock, flush=True)
        # Permission to overwrite is for one command, and is not handed on to whoever reads the file back.
        settings = asdict(config) | {"overwrite_output_dir": False}
        (folder / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
        try:
            yield
        except UsageError:
            if previous.exists() and not _has_checkpoints(folder):
                _remove_logs(folder)
                _move_logs(previous, folder)
                previous.rmdir()
                lock.truncate(0)
            raise
        lock.truncate(0)
        shutil.rmtree(previous, ignore_errors=True)
        for role in ROLE_FOLDERS:  # one that the old run exported, and this one has not, would pass for this one's
            if (manifest := read_manifest(folder / role)) and manifest.fingerprint != fingerprint:
                shutil.rmtree(folder / role)


def require_free(config: StepConfig) -> None:
    """Before the checkpoints are looked at, since a run that is stopping may be about to save one."""
    folder = Path(config.output_dir)
    if ranks.is_main() and (folder / LOCK).exists():
        with (folder / LOCK).open("a") as lock:
            _take(lock, folder)
    ranks.gathered(None)


def _take(lock: IO[str], folder: Path) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise UsageError(f"Another run is writing to --output_dir {folder}. Choose another folder.") from error
    except OSError:
        say("warning", f"the disk of {folder} has no locks, so nothing keeps a second run out of it")


def check(config: StepConfig, start: int) -> None:
    """Refuses a folder in which a run from step `start` would lose something."""
    folder = Path(config.output_dir)
    written = {(folder / name).resolve() for name in (".", *ROLE_FOLDERS, *LOG_FILES)}
    for path in map(Path, (*config.model_paths, *config.data_path, *config.eval_data_path)):
        if path.exists() and path.resolve() in written:
            raise UsageError(f"--output_dir {folder} holds {path}, which this run starts from. Choose another folder.")
    # A run that has left the folder unfinished may have left half of an export in it.
    unfinished = is_left_unfinished(folder) and not (folder / PREVIOUS).exists()
    found = [name for name in ((FILE_NAME,) if unfinished else MODEL_FILES + LOG_FILES) if (folder / name).exists()]
    if found and not start and not config.overwrite_output_dir:
        raise UsageError(
            f"--output_dir {folder} holds {found[0]} from a run with other flags, data or models. "
            "Choose another folder, or add --overwrite_output_dir."
        )
    if (manifest := read_manifest(folder)) and manifest.step != config.name:
        raise UsageError(f"--output_dir {folder} holds the result of another step, {manifest.step}. Choose another.")


def _has_checkpoints(folder: Path) -> bool:
    return any((folder / CHECKPOINTS).glob("step_*"))


def _move_logs(source: Path, target: Path) -> None:
    for name in LOG_FILES:
        if (source / name).exists():
            (source / name).rename(target / name)


def _remove_logs(folder: Path) -> None:
    for name in LOG_FILES:
        shutil.rmtree(folder / name, ignore_errors=True)
        (folder / name).unlink(missing_ok=True)
