"""Time the built samples against eager PyTorch on a GPU: length 4096, forward and backward."""

from __future__ import annotations

from collections.abc import Callable
from statistics import median

import torch

import sample_ext
from sample_ext import reference


def milliseconds(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> float:
    leaves = [each for each in inputs if each.requires_grad]
    grad = torch.randn_like(function(*inputs))
    times = []
    for _ in range(30):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        torch.autograd.grad(function(*inputs), leaves, grad)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return median(times)


def main() -> None:
    x = torch.randn(4, 4096, 16, 128, device="cuda", dtype=torch.float16, requires_grad=True)
    angles = torch.randn(4096, 64, device="cuda", dtype=torch.float16)
    qkv = [torch.randn(4, 8, 4096, 64, device="cuda", requires_grad=True) for _ in range(3)]
    print(torch.cuda.get_device_name())
    for name, inputs in (
        ("apply_rotary", [x, angles.cos(), angles.sin()]),
        ("causal_product", qkv),
    ):
        eager, ours = (
            milliseconds(getattr(each, name), *inputs) for each in (reference, sample_ext)
        )
        print(f"{name}: eager {eager:.2f} ms, extension {ours:.2f} ms, ratio {eager / ours:.1f}")


if __name__ == "__main__":
    main()
