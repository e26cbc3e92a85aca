"""An exponential moving average of a model's trained weights."""

import torch

from tercet.runtime import shards


class Ema:
    """Kept in fp32, since in bf16 steps as small as these round to nothing. Each rank keeps a slice."""

    def __init__(self, model: torch.nn.Module, decay: float) -> None:
        self.parameters, self.decay = {name: p for name, p in model.named_parameters() if p.requires_grad}, decay
        self.slices = {name: shards.my_slice(p).to(torch.float32, copy=True) for name, p in self.parameters.items()}

    def update(self) -> None:
        for name, parameter in self.parameters.items():
            self.slices[name].lerp_(shards.my_slice(parameter).float(), 1 - self.decay)

    def get(self, name: str) -> torch.Tensor:
        return shards.joined(self.slices[name], shards.shape(self.parameters[name]))

    def set(self, name: str, value: torch.Tensor) -> None:
        self.slices[name].copy_(shards.my_slice(value))

    def overwrite_model(self) -> None:
        for name, parameter in self.parameters.items():
            shards.overwrite(parameter, self.get(name))
