"""Writes folders that plain transformers loads."""

import copy
from pathlib import Path
from typing import Any

from tercet.data.template import Template
from tercet.models.packed import PackedModel, Policy
from tercet.runtime import ranks
from tercet.runtime.manifest import Manifest, withdraw_manifest


def stop_tokens(policy: Policy, template: Template) -> list[int]:
    """The checkpoint's stop tokens, the tokenizer's EOS, and the template's end of turn."""
    own = policy.model.generation_config.eos_token_id
    return sorted(template.stop_tokens | set(own if isinstance(own, list) else [] if own is None else [own]))


def export(model: PackedModel, template: Template, manifest: Manifest, folder: Path) -> None:
    """The manifest is written last, and marks the folder as whole."""
    if not ranks.is_main():
        return
    if isinstance(model, Policy):
        model.model.generation_config = _savable(model.model.generation_config, stop_tokens(model, template))
    withdraw_manifest(folder)
    model.model.save_pretrained(folder)
    template.tokenizer.save_pretrained(folder)
    manifest.write(folder)


def _savable(settings: Any, stops: list[int]) -> Any:
    """Transformers loads generation settings that it then refuses to save, such as a top-k with greedy search."""
    settings = copy.deepcopy(settings)
    try:
        settings.validate(strict=True)
    except ValueError:
        settings = type(settings)(bos_token_id=settings.bos_token_id, pad_token_id=settings.pad_token_id)
    settings.eos_token_id = stops
    # Else transformers may rebuild the settings from the model's config, and lose the stop tokens.
    settings._from_model_config = False
    return settings
