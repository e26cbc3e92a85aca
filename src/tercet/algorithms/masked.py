"""Padded per-token tensors. Masks come from lengths, never from token ids."""

import torch


def length_mask(lengths: torch.Tensor, width: int) -> torch.Tensor:
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def padded(flat: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Lays one value per answer token out in rows."""
    return flat.new_zeros(mask.shape).masked_scatter(mask, flat)


def cleared(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Unlike a product with the mask, this also clears NaN, in the value and in the gradient."""
    return torch.where(mask, x, 0.0)


def masked_mean(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return cleared(x, mask).sum() / mask.sum()


def whitened(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    centred = cleared(x - masked_mean(x, mask), mask)
    variance = centred.square().sum() / (mask.sum() - 1).clamp(min=1)
    return centred * torch.rsqrt(variance + 1e-8)


def row_mean(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """[rows, 1]"""
    return cleared(x, mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
