"""Matrix products for fp32 on an x86 CPU, through oneDNN where that beats MKL, which is torch's choice.

With AMD's AVX-512, oneDNN runs at twice MKL's speed. With AVX2 alone MKL is a tenth faster, except on the few rows of
a decoding step.
"""

import types
from typing import Any

import torch
import torch.nn.functional as F
from transformers.pytorch_utils import Conv1D

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# Below this many weights, setting up oneDNN costs more than it saves.
MIN_WEIGHTS = 2**16 if HAS_AVX512 else 2**18
FEW_ROWS = 32


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear`, by the faster way."""
    # Inductor fails on this call of oneDNN's op.
    if not _applies(weight) or not x.numel() or torch.compiler.is_compiling():
        return F.linear(x, weight, bias)
    if HAS_AVX512:
        return _Linear.apply(x, weight, bias) if torch.is_grad_enabled() else _onednn(x, weight, bias)
    if torch.is_grad_enabled() or not weight.is_contiguous() or x.numel() > FEW_ROWS * x.shape[-1]:
        return F.linear(x, weight, bias)
    # Each library copies its second operand into a layout of its own, so that had better be the small one.
    product = _onednn(weight, x.reshape(-1, x.shape[-1])).T.contiguous().view(*x.shape[:-1], -1)
    return product if bias is None else product + bias


def speed_up(model: torch.nn.Module) -> None:
    """Sends a model's linear layers through `linear`. Its parameters and their names stay."""
    for module in model.modules():
        if type(module) in (torch.nn.Linear, Conv1D) and _applies(module.get_parameter("weight")):
            module.forward = types.MethodType(_forward, module)


def _forward(module: Any, x: torch.Tensor) -> torch.Tensor:
    return linear(x, module.weight.T if isinstance(module, Conv1D) else module.weight, module.bias)


def _applies(weight: torch.Tensor) -> bool:
    return HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= MIN_WEIGHTS


def _onednn(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    # Private, but the public way copies every operand into oneDNN's own layout and back.
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        grad, rows = grad.reshape(-1, grad.shape[-1]).contiguous(), x.reshape(-1, x.shape[-1]).contiguous()
        weight_grad = None
        if wants_weight:  # in the weight's own memory order, or autograd would copy it
            weight_grad = _onednn(grad.T, rows.T) if weight.is_contiguous() else _onednn(rows.T, grad.T).T
        return (
            _onednn(grad, weight.T).view(x.shape) if wants_x else None,
            weight_grad,
            grad.sum(0) if wants_bias else None,
        )
