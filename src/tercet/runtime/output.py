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


def is_finished(config: StepConfig, fingerprint: str) -> bool:
    """Whether this very run has already ended in its folder."""
    if config.overwrite_output_dir:
        return False
    manifest = read_manifest(config.output_dir)
    return manifest is not None and manifest.fingerprint == fingerprint


@contextmanager
def claim(config: StepConfig) -> Iterator[None]:
    """Holds the folder for this process, clears old logs from it, and writes `config.yaml`."""
    folder = Path(config.output_dir)
    written = {path.resolve() for path in (folder, *(folder / name for name in ROLE_FOLDERS))}
    if any(Path(path).is_dir() and Path(path).resolve() in written for path in config.model_paths):
        raise UsageError(f"--output_dir {folder} holds a model that this run starts from. Choose another folder.")
    # Only logs beside our lock file are known to be those of a run that never finished.
    precious = MODEL_FILES if (folder / LOCK).exists() else MODEL_FILES + LOG_FILES
    if (found := [name for name in precious if (folder / name).exists()]) and not config.overwrite_output_dir:
        raise UsageError(
            f"--output_dir {folder} holds {found[0]} from a run with other flags, data or models. "
            "Choose another folder, or add --overwrite_output_dir."
        )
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
        for name in (FILE_NAME, "metrics.jsonl", "samples.jsonl"):
            (folder / name).unlink(missing_ok=True)
        shutil.rmtree(folder / "tensorboard", ignore_errors=True)
        # Permission to overwrite is for one command, and is not handed on to whoever reads the file back.
        settings = asdict(config) | {"overwrite_output_dir": False}
        (folder / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
        yield


def remove_other_roles(folder: Path, fingerprint: str) -> None:
    """What an overwritten run exported, and this one has not, would pass for part of this one."""
    for role in ROLE_FOLDERS:
        if (manifest := read_manifest(folder / role)) and manifest.fingerprint != fingerprint:
            shutil.rmtree(folder / role)
