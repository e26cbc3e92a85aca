"""From the name of a source to the files of its splits."""

import re
from pathlib import Path

from tercet.config.errors import UsageError, first_line
from tercet.data import named
from tercet.data.files import SUFFIXES, UNREAD_SUFFIXES, kind_of

Splits = dict[str, list[Path]]

HELD_OUT = ("test", "validation", "valid", "val", "dev", "eval")
# UltraFeedback and its kin have no plain `train`.
VARIANTS = ("", "_prefs", "_sft", "_gen")
SPLIT = re.compile(rf"(?<![a-z])(train|{'|'.join(HELD_OUT)})(?:ing)?({'|'.join(VARIANTS[1:])})?(?![a-z])")
NO_DATA = re.compile(r"(^|/)(\.|__)|(^|/)(readme|licen[cs]e|dataset_info|dataset_dict|state\.json)[^/]*$")


def locate(name: str) -> Splits:
    """The split to train on and then, if there is one, the one to hold out. `name` may end in `:CONFIG:SPLIT`."""
    if Path(name).is_file():
        return {"": [Path(name)]}
    if name == named.LOCAL:
        return named.local_files()
    base, config, wanted = (name, "", "") if Path(name).is_dir() else (*name.split(":", 2), "", "")[:3]
    splits = _splits(base, config)
    trains = [wanted] if wanted else list(splits) if len(splits) == 1 else [f"train{variant}" for variant in VARIANTS]
    if not (train := next((split for split in trains if split in splits), None)):
        raise UsageError(
            f"{base} has no split {trains[0]}, only {', '.join(splits)}. Choose one, as {base}:{config}:{min(splits)}."
        )
    partners = [kind + train.removeprefix("train") for kind in HELD_OUT if train.startswith("train")]
    return {split: splits[split] for split in [train, *[each for each in partners if each in splits][:1]]}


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
        found = (
            datasets.load_from_disk(folder / config) if is_saved else datasets.load_dataset(hub_name, config or None)
        )
    except Exception as error:  # the hub, the network and each file format raise their own kinds
        raise UsageError(
            f"{base} is not a file, and cannot be loaded as a data set: {first_line(error)}. "
            "Check the path, or the name, which may be NAME:CONFIG."
        ) from error
    parts = found if isinstance(found, dict) else {"train": found}
    return {str(split): [Path(file["filename"]) for file in part.cache_files] for split, part in parts.items()}


def _of_folder(folder: Path) -> Splits:
    """A file belongs to the split that its path names, and else to `train`."""
    splits: Splits = {}
    for path in sorted(folder.rglob("*")):
        within = path.relative_to(folder).as_posix().lower()
        if path.is_file() and kind_of(path) in SUFFIXES + UNREAD_SUFFIXES and not NO_DATA.search(within):
            splits.setdefault("".join([("train",), *SPLIT.findall(within)][-1]), []).append(path)
    if not splits:
        raise UsageError(f"{folder} holds no data. Give a folder with files that end in {', '.join(SUFFIXES)}.")
    return splits
