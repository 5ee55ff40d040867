"""The built samples against a float64 reference, on the CPU and on a GPU if there is one."""

import pytest
import torch

import sample_ext
from sample_ext import reference

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def random(shape, dtype, device, contiguous=True):
    if contiguous:
        return torch.randn(shape, device=device).to(dtype)
    padded = [2 * size for size in reversed(shape)]
    return torch.randn(padded, device=device).to(dtype)[::2, ::2, ::2, ::2].permute(3, 2, 1, 0)


def assert_matches(ours, theirs, inputs, contiguous):
    """The output and every gradient, relative to the largest value."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    out, expected = ours(*leaves), theirs(*exact)
    assert (out.shape, out.dtype) == (expected.shape, inputs[0].dtype)
    grad = random(out.shape, out.dtype, out.device, contiguous)
    out.backward(grad)
    expected.backward(grad.double())
    pairs = [(out, expected), *((a.grad, b.grad) for a, b in zip(leaves, exact, strict=True))]
    for actual, wanted in pairs:
        scale = max(1.0, wanted.abs().max().item()) if wanted.numel() else 1.0
        tolerance = TOLERANCE[out.dtype] * scale
        torch.testing.assert_close(actual.double(), wanted, rtol=0, atol=tolerance)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("contiguous", [True, False])
@pytest.mark.parametrize(
    ("shape", "pairs"),
    [((2, 16, 4, 64), 32), ((3, 37, 5, 47), 19), ((1, 1, 1, 2), 1), ((2, 0, 3, 8), 4)],
)
def test_rotary(device, dtype, interleaved, contiguous, shape, pairs):
    angles = torch.randn(shape[1] + 3, pairs, dtype=torch.float64, device=device)
    cos, sin = angles.cos(), angles.sin()
    assert_matches(
        lambda x: sample_ext.apply_rotary(x, cos, sin, interleaved),
        lambda x: reference.apply_rotary(x, cos, sin, interleaved),
        [random(shape, dtype, device, contiguous)],
        contiguous,
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("contiguous", [True, False])
@pytest.mark.parametrize(
    "sizes",
    [(2, 2, 128, 32, 64), (3, 1, 197, 37, 71), (1, 1, 1, 1, 1), (1, 2, 65, 70, 3), (2, 1, 0, 4, 4)],
)
def test_causal_product(device, dtype, contiguous, sizes):
    *outer, keys, values = sizes
    inputs = [random((*outer, dim), dtype, device, contiguous) for dim in (keys, keys, values)]
    assert_matches(sample_ext.causal_product, reference.causal_product, inputs, contiguous)


def test_bad_input_raises_the_fitting_error():
    x, table = torch.zeros(1, 4, 2, 8), torch.zeros(4, 4)
    with pytest.raises(ValueError, match=r"batch, length, heads, dim.*\[4, 2, 8\]"):
        sample_ext.apply_rotary(x[0], table, table)
    with pytest.raises(ValueError, match="2 positions, and x has 4"):
        sample_ext.apply_rotary(x, table[:2], table[:2])
    with pytest.raises(TypeError, match="floating point"):
        sample_ext.apply_rotary(x.int(), table, table)
    with pytest.raises(ValueError, match="v must have"):
        sample_ext.causal_product(x, x, x[:, :2])
    with pytest.raises(TypeError, match="float32"):
        sample_ext.causal_product(x.half(), x.half(), x.half())
