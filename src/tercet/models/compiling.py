"""torch.compile, a layer at a time: all layers share one graph, and it takes any number of tokens."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from transformers.modeling_layers import GradientCheckpointingLayer

from tercet.config.base import StepConfig

# Trained weights times tokens per rank. It is about five minutes of an H100, of which compiling saves about a fifth.
WORK_THAT_REPAYS = 2e16

DYNAMO = {
    "recompile_limit": 64,  # each model, with and without a gradient and an adapter, needs graphs of the same code
    "specialize_float": True,
    "suppress_errors": True,  # where Triton or a C compiler is missing, torch then warns and runs the plain code
}


def wants_compiling(config: StepConfig, device: str, work: float) -> bool:
    return config.compile == "true" or (config.compile == "auto" and device == "cuda" and work >= WORK_THAT_REPAYS)


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch._dynamo.config.load_config(DYNAMO)
    return torch.compile(function, dynamic=True)


def compile_layers(model: torch.nn.Module) -> None:
    """The hooks, of gradient checkpointing and of DeepSpeed, stay outside the graph."""
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = functools.partial(compiled(type(layer).forward), layer)
