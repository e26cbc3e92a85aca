"""From the name of a source to the files of its splits."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from tercet.config.errors import UsageError, first_line
from tercet.data import named
from tercet.data.files import SUFFIXES, UNREAD_SUFFIXES, kind_of

Splits = dict[str, list[Path]]

HELD_OUT = ("test", "validation", "valid", "val", "dev", "eval")
# UltraFeedback and its kin have no plain `train`.
VARIANTS = ("", "_prefs", "_sft", "_gen")
NAMES = f"train|{'|'.join(HELD_OUT)}"
SPLIT = re.compile(rf"(?<![a-z])({NAMES})(?:ing|uation|s|set|data)?({'|'.join(VARIANTS[1:])})?(?![a-z])")
NO_DATA = re.compile(r"(^|/)(\.|__)|(^|/)(readme|licen[cs]e|dataset_infos?|dataset_dict|state)\.[a-z]+$")
OTHER = "other"
LISTED_FILES = 6


class Location(NamedTuple):
    train: list[Path]
    held_out: list[Path]
    note: str = ""
    """What was taken for what, and what was left out, where there was a choice."""


def locate(name: str) -> Location:
    """`name` may end in `:CONFIG:SPLIT`."""
    if Path(name).is_file():
        return Location([Path(name)], [])
    if name == named.LOCAL:
        return Location(*named.local_files())
    base, config, wanted = (name, "", "") if Path(name).is_dir() else (*name.split(":", 2), "", "")[:3]
    splits = _splits(base, config)
    trains = [wanted] if wanted else list(splits) if len(splits) == 1 else [f"train{variant}" for variant in VARIANTS]
    if not (train := next((split for split in trains if split in splits), None)):
        raise UsageError(
            f"{base} has no split {trains[0]}, only {', '.join(splits)}. Choose one, as {base}:{config}:{min(splits)}."
        )
    partners = [kind + train.removeprefix("train") for kind in HELD_OUT if train.startswith("train")]
    held_out = [each for each in partners if each in splits][:1]
    uses = {
        "trains on": [train],
        "holds out": held_out,
        "leaves out": [s for s in splits if s not in (train, *held_out)],
    }

    def listed(chosen: list[str]) -> str:
        files = [file for split in chosen for file in splits[split]]
        names = chosen if all(file.suffix == ".arrow" for file in files) else [repr(file.name) for file in files]
        return ", ".join(names[:LISTED_FILES]) + f" and {len(names) - LISTED_FILES} more" * (len(names) > LISTED_FILES)

    note = "; ".join(f"{use} {listed(chosen)}" for use, chosen in uses.items() if chosen)
    return Location(splits[train], splits[held_out[0]] if held_out else [], note)


def _splits(base: str, config: str) -> Splits:
    folder = Path(base)
    looks_like_file = base.startswith((".", "/", "~")) or kind_of(folder) in SUFFIXES + UNREAD_SUFFIXES
    if not folder.is_dir() and (looks_like_file or len(folder.parts) > 2):
        raise UsageError(f"There is no file {base} (the working folder is {Path.cwd()}). Check the path.")
    is_saved = (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()
    has_card = (folder / "README.md").is_file() and b"\nconfigs:" in (folder / "README.md").read_bytes()
    if folder.is_dir() and not (is_saved or has_card):
        return _of_folder(folder / config)
    import datasets  # takes a second, and files do not need it

    try:
        hub_name = base if folder.is_dir() else named.HUB_NAMES.get(base, base)
        if is_saved:
            found = datasets.load_from_disk(folder / config)
        else:
            is_table = datasets.load_dataset_builder(hub_name, config or None).name == "csv"
            as_text: dict[str, Any] = (
                {"converters": dict.fromkeys(range(1000), str), "na_filter": False} if is_table else {}
            )
            found = datasets.load_dataset(hub_name, config or None, **as_text)
    except Exception as error:  # the hub, the network and each file format raise their own kinds
        raise UsageError(
            f"{base} is not a file, and cannot be loaded as a data set: {first_line(error)}. "
            "Check the path, or the name, which may be NAME:CONFIG."
        ) from error
    parts = found if isinstance(found, dict) else {"train": found}
    return {str(split): [Path(file["filename"]) for file in part.cache_files] for split, part in parts.items()}


def _of_folder(folder: Path) -> Splits:
    """A file belongs to the split that its folder names, or else its own name."""
    paths = {path.relative_to(folder).as_posix().lower(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    paths = {
        k: path for k, path in paths.items() if kind_of(path) in SUFFIXES + UNREAD_SUFFIXES and not NO_DATA.search(k)
    }
    splits: Splits = {}
    has_more_than_text = any(kind_of(path) != ".txt" for path in paths.values())
    has_train = any(match[1] == "train" for within in paths if (match := SPLIT.search(within)))
    for within, path in paths.items():
        split = "".join(match.groups("")) if (match := SPLIT.search(within)) else OTHER if has_train else "train"
        is_note = has_more_than_text and kind_of(path) == ".txt"
        splits.setdefault(OTHER if is_note else split, []).append(path)
    if not splits:
        raise UsageError(f"{folder} holds no data. Give a folder with files that end in {', '.join(SUFFIXES)}.")
    return splits
