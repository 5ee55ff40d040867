"""Check a public project's CUDA code on a GPU: `public_checks.py NAME SOURCE_FOLDER`.

Each runs the project's own tests, or compares its CUDA results with its own CPU results.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

import torch


def same_on_both(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> None:
    """Forward, and backward through the first input."""
    results = []
    for device in ("cpu", "cuda"):
        moved = [each.to(device, copy=True) for each in inputs]
        output = function(moved[0].requires_grad_(), *moved[1:])
        output.square().sum().backward()
        results.append([output.detach().cpu(), moved[0].grad.cpu()])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def torchsort(source: Path) -> None:
    from torchsort import soft_rank, soft_sort

    for function in (soft_rank, soft_sort):
        for kind in ("l2", "kl"):
            values = torch.randn(8, 37, dtype=torch.float64)
            same_on_both(lambda x, f=function, kind=kind: f(x, regularization=kind), values)


def torch_spline_conv(source: Path) -> None:
    from torch_spline_conv import spline_conv

    x, edges, pseudo = torch.rand(30, 3), torch.randint(30, (2, 200)), torch.rand(200, 2)
    is_open = torch.tensor([1, 0], dtype=torch.uint8)
    same_on_both(spline_conv, x, edges, pseudo, torch.rand(25, 3, 4), torch.tensor([5, 5]), is_open)


def causal_conv1d(source: Path) -> None:
    import pytest

    class Sample:
        def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
            items[:] = [each for each in items if "race" not in each.name][::97]  # of thousands

    arguments = ["-q", "--import-mode=importlib", "-p", "no:cacheprovider", str(source / "tests")]
    if pytest.main(arguments, [Sample()]) != 0:
        raise SystemExit(1)


def pytorch_fast_transformers(source: Path) -> None:
    from fast_transformers.causal_product import causal_dot_product

    same_on_both(causal_dot_product, *torch.rand(3, 2, 4, 65, 32))


def chamferdist(source: Path) -> None:
    from chamferdist import ChamferDistance

    same_on_both(ChamferDistance(), torch.rand(2, 100, 3), torch.rand(2, 77, 3))


CHECKS = {
    each.__name__.replace("_", "-"): each
    for each in (
        torchsort,
        torch_spline_conv,
        causal_conv1d,
        pytorch_fast_transformers,
        chamferdist,
    )
}

if __name__ == "__main__":
    torch.manual_seed(0)
    CHECKS[sys.argv[1]](Path(sys.argv[2]))
