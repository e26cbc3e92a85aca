"""Claims a run's output folder without losing anything that is in it."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import yaml

from tercet.config.base import StepConfig
from tercet.config.errors import UsageError
from tercet.runtime.manifest import FILE_NAME, read_manifest

ROLE_FOLDERS = ("actor", "critic", "actor_ema")
MODEL_FILES = (FILE_NAME, "config.json", "model.safetensors", *ROLE_FOLDERS)
LOG_FILES = ("config.yaml", "metrics.jsonl", "samples.jsonl", "tensorboard")
LOCK = ".tercet.lock"
# The logs of a run that is being overwritten. They stay as long as its model does.
PREVIOUS = ".previous_logs"


def is_finished(config: StepConfig, fingerprint: str) -> bool:
    """Whether this very run has already ended in its folder."""
    folder = Path(config.output_dir)
    if config.overwrite_output_dir or (folder / PREVIOUS).exists() or not (manifest := read_manifest(folder)):
        return False
    has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("actor/*.safetensors"))
    return has_weights and manifest.fingerprint == fingerprint


@contextmanager
def claim(config: StepConfig, fingerprint: str) -> Iterator[None]:
    """Holds the folder for this process, and writes `config.yaml`. An old model stays until the new one is saved."""
    folder = Path(config.output_dir)
    _check(config, folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / LOCK).open("w")
    except OSError as error:
        raise UsageError(f"Cannot write to --output_dir {folder}: {error.strerror}. Choose another folder.") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UsageError(f"Another run is writing to --output_dir {folder}. Choose another folder.") from error
        previous = folder / PREVIOUS
        if (folder / FILE_NAME).exists() and not previous.exists():
            previous.mkdir()
            _move_logs(folder, previous)
        _remove_logs(folder)
        # Permission to overwrite is for one command, and is not handed on to whoever reads the file back.
        settings = asdict(config) | {"overwrite_output_dir": False}
        (folder / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
        try:
            yield
        except UsageError:
            if previous.exists():
                _remove_logs(folder)
                _move_logs(previous, folder)
                previous.rmdir()
            raise
        shutil.rmtree(previous, ignore_errors=True)
        for role in ROLE_FOLDERS:  # one that the old run exported, and this one has not, would pass for this one's
            if (manifest := read_manifest(folder / role)) and manifest.fingerprint != fingerprint:
                shutil.rmtree(folder / role)


def _check(config: StepConfig, folder: Path) -> None:
    written = {(folder / name).resolve() for name in (".", *ROLE_FOLDERS, *LOG_FILES)}
    for path in map(Path, (*config.model_paths, *config.data_path, *config.eval_data_path)):
        if path.exists() and path.resolve() in written:
            raise UsageError(f"--output_dir {folder} holds {path}, which this run starts from. Choose another folder.")
    # Only logs beside our lock file are known to be those of a run that never finished.
    precious = MODEL_FILES if (folder / LOCK).exists() else MODEL_FILES + LOG_FILES
    if (found := [name for name in precious if (folder / name).exists()]) and not config.overwrite_output_dir:
        raise UsageError(
            f"--output_dir {folder} holds {found[0]} from a run with other flags, data or models. "
            "Choose another folder, or add --overwrite_output_dir."
        )
    if (manifest := read_manifest(folder)) and manifest.step != config.name:
        raise UsageError(f"--output_dir {folder} holds the result of another step, {manifest.step}. Choose another.")


def _move_logs(source: Path, target: Path) -> None:
    for name in LOG_FILES:
        if (source / name).exists():
            (source / name).rename(target / name)


def _remove_logs(folder: Path) -> None:
    shutil.rmtree(folder / "tensorboard", ignore_errors=True)
    for name in LOG_FILES:
        (folder / name).unlink(missing_ok=True)
