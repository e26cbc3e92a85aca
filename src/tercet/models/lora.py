"""LoRA, through peft. The layers go into the transformers model itself, and are never merged into its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from tercet.config.base import Optimization
from tercet.config.errors import UsageError


def target_layers(model: Any, optimization: Optimization) -> dict[str, Any]:
    """The linear layers, apart from the head, whose names hold --lora_module_name."""
    heads = model.get_output_embeddings(), getattr(model, "score", None)
    linear = {n: m for n, m in model.named_modules() if type(m) in (torch.nn.Linear, Conv1D) and m not in heads}
    if chosen := {name: layer for name, layer in linear.items() if optimization.lora_module_name in name}:
        return chosen
    found = f"Its linear layers have names such as {next(iter(linear))}" if linear else "It has none"
    raise UsageError(
        f"LoRA finds no linear layer with {optimization.lora_module_name!r} in its name in {model.name_or_path}. "
        f"{found}. Change the lora_module_name flag, or leave it out."
    )


def add_lora(model: Any, optimization: Optimization) -> Any:
    """Freezes all but the new layers and a score head. Returns peft's settings."""
    import peft  # takes a second, and most runs do not need it

    layers, is_scorer = target_layers(model, optimization), hasattr(model, "score")
    settings = peft.LoraConfig(
        r=optimization.lora_dim,
        lora_alpha=optimization.lora_alpha,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        base_model_name_or_path=model.name_or_path,
    )
    peft.inject_adapter_in_model(settings, model)
    if is_scorer:
        model.score.requires_grad_(True)
    return settings


def lora_layers(model: torch.nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


@contextmanager
def adapter_off(model: torch.nn.Module) -> Iterator[None]:
    """Within the block, the model is what it was before training."""
    layers = lora_layers(model).values()
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
