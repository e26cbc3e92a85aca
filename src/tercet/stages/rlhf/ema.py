"""An exponential moving average of the actor's weights."""

import torch


class Ema:
    """Kept in fp32: in bf16, steps as small as these round to nothing."""

    def __init__(self, model: torch.nn.Module, decay: float) -> None:
        self.parameters, self.decay = list(model.parameters()), decay
        self.averages = [parameter.detach().to(torch.float32, copy=True) for parameter in self.parameters]

    @torch.no_grad()
    def update(self) -> None:
        for average, parameter in zip(self.averages, self.parameters, strict=True):
            average.lerp_(parameter.float(), 1 - self.decay)

    @torch.no_grad()
    def overwrite_model(self) -> None:
        for average, parameter in zip(self.averages, self.parameters, strict=True):
            parameter.copy_(average)
