"""Varied programs for `load_inline`: eight kinds of kernel, each with eight operations."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice, product
from string import Template
from typing import Any, NamedTuple

_INDEX = "int i = blockIdx.x * blockDim.x + threadIdx.x;"
_TORCH = "#include <torch/extension.h>\n#include <cuda_runtime.h>\n"
# Each is a prototype, and a CUDA source in which $value computes something from `v`.
_KINDS = {
    "map": (
        "torch::Tensor $name(torch::Tensor x)",
        f"""{_TORCH}
__global__ void kernel(const float* x, float* y, int n) {{
  {_INDEX}
  if (i < n) {{ float v = x[i]; y[i] = $value; }}
}}
$prototype {{
  auto y = torch::empty_like(x);
  int n = x.numel();
  kernel<<<(n + 255) / 256, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), n);
  return y;
}}""",
    ),
    "add": (
        "torch::Tensor $name(torch::Tensor a, torch::Tensor b, float scale)",
        f"""{_TORCH}
__global__ void kernel(const float* a, const float* b, float* out, float scale, int n) {{
  {_INDEX}
  if (i < n) {{ float v = a[i] + scale * b[i]; out[i] = $value; }}
}}
$prototype {{
  TORCH_CHECK(a.is_cuda() && a.sizes() == b.sizes(), "the inputs don't match");
  auto out = torch::zeros_like(a);
  kernel<<<(a.numel() + 255) / 256, 256>>>(
      a.data_ptr<float>(), b.data_ptr<float>(), out.data_ptr<float>(), scale, a.numel());
  return out;
}}""",
    ),
    "matmul": (
        "torch::Tensor $name(torch::Tensor A, torch::Tensor B)",
        f"""{_TORCH}
__global__ void kernel(const float* A, const float* B, float* C, int M, int N, int K) {{
  __shared__ float a[16][16], b[16][16];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, col = blockIdx.x * 16 + x;
  float v = 0;
  for (int t = 0; t < K; t += 16) {{
    a[y][x] = row < M && t + x < K ? A[row * K + t + x] : 0;
    b[y][x] = col < N && t + y < K ? B[(t + y) * N + col] : 0;
    __syncthreads();
    for (int k = 0; k < 16; ++k) v += a[y][k] * b[k][x];
    __syncthreads();
  }}
  if (row < M && col < N) C[row * N + col] = $value;
}}
$prototype {{
  int M = A.size(0), K = A.size(1), N = B.size(1);
  auto C = torch::zeros({{M, N}}, A.options());
  kernel<<<dim3((N + 15) / 16, (M + 15) / 16), dim3(16, 16)>>>(
      A.data_ptr<float>(), B.data_ptr<float>(), C.data_ptr<float>(), M, N, K);
  return C;
}}""",
    ),
    "dispatch": (
        "torch::Tensor $name(const torch::Tensor& input)",
        f"""{_TORCH}
template <typename scalar_t> __global__ void kernel(scalar_t* x, int64_t n) {{
  {_INDEX}
  if (i < n) {{ float v = x[i]; x[i] = $value; }}
}}
$prototype {{
  auto output = input.contiguous().clone();
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(input.scalar_type(), "$name", [&] {{
    kernel<<<(output.numel() + 255) / 256, 256>>>(output.data_ptr<scalar_t>(), output.numel());
  }});
  return output;
}}""",
    ),
    "reduce": (
        "torch::Tensor $name(torch::Tensor x, int64_t dim)",
        f"""{_TORCH}#include <cmath>

__global__ void kernel(const float* x, float* totals, int width) {{
  float sum = 0;
  for (int j = threadIdx.x; j < width; j += 32) {{
    float v = x[blockIdx.x * width + j];
    sum += $value;
  }}
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
  if (threadIdx.x == 0) totals[blockIdx.x] = sum;
}}
$prototype {{
  auto rows = x.transpose(dim, -1).contiguous().view({{-1, x.size(dim)}});
  auto totals = torch::empty({{rows.size(0)}}, x.options());
  kernel<<<rows.size(0), 32>>>(rows.data_ptr<float>(), totals.data_ptr<float>(), rows.size(1));
  return totals;
}}""",
    ),
    "stream": (
        "void $name(torch::Tensor x, torch::Tensor bias)",
        f"""#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>

__global__ void kernel(float* x, const float* bias, int n, int width) {{
  {_INDEX}
  if (i < n) {{ float v = x[i] + bias[i % width]; x[i] = $value; }}
}}
$prototype {{
  kernel<<<(x.numel() + 255) / 256, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), bias.data_ptr<float>(), x.numel(), bias.numel());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}}""",
    ),
    "accessor": (
        "std::vector<torch::Tensor> $name(torch::Tensor x)",
        f"""{_TORCH}#include <vector>

using Matrix = torch::PackedTensorAccessor32<float, 2, torch::RestrictPtrTraits>;
__global__ void kernel(Matrix x, Matrix y) {{
  {_INDEX}
  if (i < x.size(1)) {{ float v = x[blockIdx.y][i]; y[i][blockIdx.y] = $value; }}
}}
$prototype {{
  auto y = x.new_empty({{x.size(1), x.size(0)}});
  kernel<<<dim3((x.size(1) + 63) / 64, x.size(0)), 64>>>(
      x.packed_accessor32<float, 2, torch::RestrictPtrTraits>(),
      y.packed_accessor32<float, 2, torch::RestrictPtrTraits>());
  return {{y, y.sum(0)}};
}}""",
    ),
    "half": (
        "torch::Tensor $name(torch::Tensor x, double eps)",
        f"""#include <cuda_fp16.h>

__global__ void kernel(const __half* x, __half* y, float eps, int n) {{
  {_INDEX}
  if (i < n) {{ float v = __half2float(x[i]) + eps; y[i] = __float2half($value); }}
}}
$prototype {{
  auto halves = x.to(torch::kHalf), y = torch::empty_like(halves);
  kernel<<<(x.numel() + 255) / 256, 256>>>(
      (const __half*)halves.data_ptr(), (__half*)y.data_ptr(), eps, x.numel());
  return y;
}}""",
    ),
}
# Each is an expression in CUDA, and the same for a tensor.
_OPERATIONS = {
    "relu": ("fmaxf(v, 0.f)", lambda v: v.relu()),
    "swish": ("v / (1.f + expf(-v))", lambda v: v * v.sigmoid()),
    "tanh": ("tanhf(v)", lambda v: v.tanh()),
    "square": ("v * v", lambda v: v * v),
    "sine": ("sinf(v)", lambda v: v.sin()),
    "softsign": ("v / (1.f + fabsf(v))", lambda v: v / (1 + v.abs())),
    "clamp": ("fminf(fmaxf(v, -1.f), 1.f)", lambda v: v.clamp(-1, 1)),
    "softplus": ("log1pf(expf(v))", lambda v: v.exp().log1p()),
}


class Program(NamedTuple):
    """The first arguments of `load_inline`. Its one function has the module's name."""

    name: str
    cpp_source: str
    cuda_source: str

    @property
    def arguments(self) -> dict[str, Any]:
        sources = {"cpp_sources": self.cpp_source, "cuda_sources": self.cuda_source}
        return {"name": self.name, **sources, "functions": [self.name]}

    def check(self, module: Any) -> None:
        """Run the loaded program on the GPU, and compare its result with torch's own."""
        import torch

        kind, _, operation = self.name.partition("_")
        run, (_, apply) = getattr(module, self.name), _OPERATIONS[operation]
        x, y = torch.randn(2, 40, 40, device="cuda")
        if kind == "add":
            found, expected = run(x, y, 0.5), apply(x + 0.5 * y)
        elif kind == "matmul":
            found, expected = run(x, y), apply((x.double() @ y.double()).float())
        elif kind == "reduce":
            found, expected = run(x, 1), apply(x).sum(1)
        elif kind == "stream":
            found, expected = x, apply(x + y[0])
            run(x, y[0])
        elif kind == "accessor":
            found, expected = run(x)[0], apply(x).T
        elif kind == "half":
            found, expected = run(x, 0.25), apply(x.half().float() + 0.25).half()
        else:
            found, expected = run(x), apply(x)
        torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-3)


def programs(count: int) -> Iterator[Program]:
    """Yield up to 64 programs. Each eight in a row are of all kinds."""
    if count > len(_OPERATIONS) * len(_KINDS):
        raise ValueError(f"there are not {count} programs")
    for operation, kind in islice(product(_OPERATIONS, _KINDS), count):
        name = f"{kind}_{operation}"
        value, _ = _OPERATIONS[operation]
        prototype, source = _KINDS[kind]
        declared = Template(prototype).substitute(name=name)
        cuda = Template(source).substitute(name=name, prototype=declared, value=value)
        yield Program(name, f"{declared};", cuda)
