"""The reward models and critics that DeepSpeed-Chat saves: a bare backbone and a `v_head` in one pickle."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
import transformers

from tercet.config.errors import UsageError, first_line

WEIGHTS = "pytorch_model.bin"
HEAD = "v_head.weight"
BACKBONE = re.compile(r"^rwtranr?sformer\.")  # misspelt in the checkpoints of 2023


def is_its_config(config: Any) -> bool:
    return hasattr(config, "end_token_id")


def reward_file(path: str, config: Any) -> str | None:
    """The weights' file, if the model is such a reward model. Only the names of its weights tell."""
    if not is_its_config(config) and (not Path(path).is_dir() or any(Path(path).glob("*.safetensors"))):
        return None
    try:
        file = transformers.utils.cached_file(path, WEIGHTS)
    except OSError:  # the weights are in another format
        return None
    if not file:
        return None
    names = _read(file, "meta")
    return file if HEAD in names and any(map(BACKBONE.match, names)) else None


def classifier_weights(file: str, backbone_name: str) -> dict[str, torch.Tensor]:
    """Under the names that transformers' sequence classifiers have."""
    weights = _read(file, "cpu")
    weights["score.weight"] = weights.pop(HEAD)
    return {BACKBONE.sub(f"{backbone_name}.", name): tensor for name, tensor in weights.items()}


def _read(file: str, device: str) -> dict[str, torch.Tensor]:
    try:
        return dict(torch.load(file, map_location=device, weights_only=True, mmap=zipfile.is_zipfile(file)))
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{file} is damaged, or holds more than weights, and loading that could run code. Save the weights alone."
        ) from error
    except (OSError, RuntimeError, EOFError, KeyError, IndexError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot read {file}: {first_line(error)}. Give a whole model folder.") from error
