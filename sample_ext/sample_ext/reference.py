"""The same two functions in eager PyTorch."""

import torch


def apply_rotary(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False
) -> torch.Tensor:
    length, pairs = x.shape[1], cos.shape[1]
    cos, sin = cos[:length, None], sin[:length, None]
    turned, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    if interleaved:
        a, b = turned[..., 0::2], turned[..., 1::2]
    else:
        a, b = turned[..., :pairs], turned[..., pairs:]
    halves = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1 if interleaved else -2)
    return torch.cat([halves.flatten(-2), rest], dim=-1)


def causal_product(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return (q @ k.transpose(-1, -2)).tril() @ v
