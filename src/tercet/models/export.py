"""Writes folders that plain transformers loads."""

import copy
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from tercet.data.template import Template
from tercet.models.card import write_card
from tercet.models.lora import lora_layers
from tercet.models.packed import PackedModel, Policy
from tercet.runtime import ranks, shards
from tercet.runtime.manifest import Manifest, withdraw_manifest
from tercet.runtime.results import read_results
from tercet.runtime.text import dispensable


def stop_tokens(policy: Policy, template: Template) -> list[int]:
    """The checkpoint's stop tokens, the tokenizer's EOS, and the template's end of turn."""
    own = policy.model.generation_config.eos_token_id
    return sorted(template.stop_tokens | set(own if isinstance(own, list) else [] if own is None else [own]))


def export(model: PackedModel, template: Template, manifest: Manifest, folder: Path) -> None:
    """All ranks must call it, and training can go on. The manifest is written last, and marks the folder as whole."""
    weights = _whole_weights(model.model)
    if ranks.is_main():
        withdraw_manifest(folder)
        shutil.rmtree(folder / "adapter", ignore_errors=True)
        # Saving writes to the model's settings, so it is done through a shell that has copies of them.
        shell = copy.copy(model.model)
        shell.config = copy.deepcopy(shell.config)
        if isinstance(model, Policy):
            shell.generation_config = _savable(shell.generation_config, stop_tokens(model, template))
        if model.lora:
            _save_adapter(model, weights, folder / "adapter")
            weights = _merged(model.model, weights)
        shell.save_pretrained(folder, state_dict=weights)
        template.tokenizer.save_pretrained(folder)
        with dispensable("the model card"):
            role = folder.stem if manifest.step == "rlhf" else None  # step 3 has a folder for each of its models
            write_card(read_results(folder.parent if role else folder), folder, role)
        manifest.write(folder)
    ranks.gathered(None)  # the others wait here, where the time limit is long, and not in one of ZeRO's groups


def _whole_weights(model: Any) -> dict[str, torch.Tensor]:
    """In the main rank's CPU memory. Tied weights stay one tensor."""
    weights, seen = {}, {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            with shards.gathered([tensor]):
                seen[id(tensor)] = (
                    tensor.detach().to("cpu", copy=shards.is_sharded(tensor)) if ranks.is_main() else None
                )
        if (whole := seen[id(tensor)]) is not None:
            weights[name] = whole
    return weights


def _merged(model: Any, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    merged = {name.replace(".base_layer.", "."): tensor for name, tensor in weights.items() if ".lora_" not in name}
    for name, layer in lora_layers(model).items():
        down, up = (weights[f"{name}.lora_{side}.default.weight"].float() for side in "AB")
        change, base = layer.scaling["default"] * up @ down, merged[f"{name}.weight"]
        merged[f"{name}.weight"] = (base + (change.T if layer.fan_in_fan_out else change)).to(base.dtype).contiguous()
    return merged


def _save_adapter(model: PackedModel, weights: dict[str, torch.Tensor], folder: Path) -> None:
    """As peft saves one."""
    trained = {name for name, parameter in model.model.named_parameters() if parameter.requires_grad}
    kind = {"task_type": "CAUSAL_LM"} if isinstance(model, Policy) else {"task_type": "SEQ_CLS"}
    replace(model.lora, inference_mode=True, **kind).save_pretrained(str(folder))
    tensors = {f"base_model.model.{name.replace('.default.', '.')}": weights[name].clone() for name in trained}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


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
