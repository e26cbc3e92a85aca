"""`tercet.json`: what a finished step tells the next one."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tercet.config.errors import UsageError

FILE_NAME = "tercet.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Share:
    """The part of a source that a step trained on: prompts whose hash lies in [start, end)."""

    step: str
    source: str
    digest: str
    start: float
    end: float
    holds_out: bool = True
    """Whether the source's held-out prompts were left out first, as they are unless --eval_data_path is given."""

    def is_of(self, source: str, digest: str) -> bool:
        """A file that was edited keeps its name, and one that was moved keeps its digest."""
        return source == self.source or digest == self.digest


@dataclass(frozen=True, kw_only=True)
class Manifest:
    step: str
    fingerprint: str
    """A hash of the flags, data and earlier steps that made this run."""
    data_split: str | None
    shares: list[Share]
    """This step's, and those of the steps that it started from."""
    prompt_format: str
    system_prompt: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    reward_mean: float | None = None
    reward_std: float | None = None
    """With the mean, what standardises the output of a reward model or a critic."""

    def write(self, folder: Path) -> None:
        partial = folder / f"{FILE_NAME}.partial"
        partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n")
        partial.replace(folder / FILE_NAME)


def withdraw_manifest(folder: Path) -> None:
    """Before a model is written over, so that half of one never passes for finished."""
    (folder / FILE_NAME).unlink(missing_ok=True)


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    stored: dict[str, Any] = json.loads(path.read_bytes())
    if (version := stored.pop("format_version")) > newest:
        raise UsageError(f"{path} has format {version}, and this Tercet reads {newest}. Upgrade Tercet.")
    return stored


def read_manifest(folder: str | Path) -> Manifest | None:
    """None for a model that Tercet did not make."""
    path = Path(folder) / FILE_NAME
    if not path.is_file():
        return None
    try:
        stored = read_versioned(path, FORMAT_VERSION)
        stored["shares"] = [Share(**share) for share in stored["shares"]]
        return Manifest(**stored)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({error}). Restore it, or delete it to use the model alone.") from error
