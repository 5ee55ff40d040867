"""Two CUDA extensions with autograd wrappers. Each also runs on the CPU."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from . import causal_attention, rotary_emb

__all__ = ["apply_rotary", "causal_product"]


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool
    ) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return rotary_emb.rotate(x, cos, sin, interleaved, inverse=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_x = rotary_emb.rotate(grad, *ctx.saved_tensors, ctx.interleaved, inverse=True)
        return grad_x, None, None, None


class _CausalProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(q, k, v)
        return causal_attention.forward(q, k, v)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(causal_attention.backward(*ctx.saved_tensors, grad))


def apply_rotary(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False
) -> torch.Tensor:
    """Rotate the first `2 * pairs` features of x, which is [batch, length, heads, dim].

    cos and sin are constants, [length, pairs]. A pair is features (i, i + pairs), or with
    `interleaved` (2i, 2i + 1).
    """
    if cos.requires_grad or sin.requires_grad:
        raise ValueError("cos and sin get no gradient: detach them")
    return _Rotary.apply(x, cos, sin, interleaved)


def causal_product(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """out[i] = sum over j <= i of (q[i] . k[j]) v[j], for [batch, heads, length, dim] inputs."""
    return _CausalProduct.apply(q, k, v)
