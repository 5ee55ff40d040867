// Linear attention's causal product: out[i] = sum over j <= i of (q[i] . k[j]) v[j].
//
// With the running sum S[i] = sum over j <= i of k[j] v[j]^T, out[i] = q[i]^T S[i], which takes time
// linear in the length. Each gradient is the same product, some of them run backwards in time.
#include <torch/extension.h>

#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>

#include <vector>

namespace {

// Contiguous [sequences, length, keys] for q and k, and [sequences, length, values] for v and out.
struct Shape {
  int64_t sequences, length, keys, values;
  bool reversed;

  __host__ __device__ int64_t row(int64_t sequence, int64_t step) const {
    return sequence * length + (reversed ? length - 1 - step : step);
  }
};

// The sequence is cut into chunks, so that they can run side by side. A block has one chunk and
// one thread per column of S, and holds kTile of its rows at a time.
constexpr int kChunk = 64;
constexpr int kTile = 32;
constexpr int kThreads = 64;

// With kOutput false, write each chunk's own sum of k v^T to `sums`. With kOutput true, `sums`
// holds S at the end of each chunk; start from the one before, and write the outputs.
template <typename T, bool kOutput>
__global__ void chunk_kernel(Shape shape, int64_t chunks, const T* __restrict__ q,
                             const T* __restrict__ k, const T* __restrict__ v,
                             T* __restrict__ sums, T* __restrict__ out) {
  __shared__ T q_tile[kChunk][kTile], k_tile[kChunk][kTile];
  const int64_t sequence = blockIdx.x / chunks, chunk = blockIdx.x % chunks;
  const int64_t column = blockIdx.y * int64_t{kThreads} + threadIdx.x;
  const int64_t start = chunk * kChunk;
  const int steps = shape.length - start < kChunk ? shape.length - start : kChunk;

  for (int64_t first_key = 0; first_key < shape.keys; first_key += kTile) {
    __syncthreads();
    for (int cell = threadIdx.x; cell < steps * kTile; cell += kThreads) {
      const int step = cell / kTile, key = cell % kTile;
      const bool exists = first_key + key < shape.keys;
      const int64_t at = shape.row(sequence, start + step) * shape.keys + first_key + key;
      k_tile[step][key] = exists ? k[at] : T(0);
      if (kOutput) q_tile[step][key] = exists ? q[at] : T(0);
    }
    __syncthreads();
    if (column >= shape.values) continue;

    const auto sum_at = [&](int64_t block, int key) {
      return (block * shape.keys + first_key + key) * shape.values + column;
    };
    T state[kTile];
#pragma unroll
    for (int key = 0; key < kTile; ++key) {
      const bool continues = kOutput && chunk > 0 && first_key + key < shape.keys;
      state[key] = continues ? sums[sum_at(blockIdx.x - 1, key)] : T(0);
    }
    for (int step = 0; step < steps; ++step) {
      const int64_t at = shape.row(sequence, start + step) * shape.values + column;
      const T value = v[at];
      T total = 0;
#pragma unroll
      for (int key = 0; key < kTile; ++key) {
        state[key] += k_tile[step][key] * value;
        if (kOutput) total += q_tile[step][key] * state[key];
      }
      if (kOutput) out[at] = first_key == 0 ? total : out[at] + total;
    }
#pragma unroll
    for (int key = 0; key < kTile; ++key) {
      if (!kOutput && first_key + key < shape.keys) sums[sum_at(blockIdx.x, key)] = state[key];
    }
  }
}

template <typename T>
void product_cuda(const Shape& shape, const T* q, const T* k, const T* v, torch::Tensor& out) {
  const c10::cuda::CUDAGuard guard(out.device());
  const int64_t chunks = (shape.length + kChunk - 1) / kChunk;
  const int64_t column_blocks = (shape.values + kThreads - 1) / kThreads;
  TORCH_CHECK_VALUE(
      shape.sequences * chunks <= std::numeric_limits<int>::max() && column_blocks <= 65535,
      "the input is too large");
  const dim3 grid(shape.sequences * chunks, column_blocks);
  const auto stream = at::cuda::getCurrentCUDAStream();
  auto sums = torch::empty({shape.sequences, chunks, shape.keys * shape.values}, out.options());
  chunk_kernel<T, false><<<grid, kThreads, 0, stream>>>(shape, chunks, q, k, v, sums.data_ptr<T>(),
                                                       out.data_ptr<T>());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  sums.cumsum_(1);
  chunk_kernel<T, true><<<grid, kThreads, 0, stream>>>(shape, chunks, q, k, v, sums.data_ptr<T>(),
                                                      out.data_ptr<T>());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

template <typename T>
void product_cpu(const Shape& shape, const T* q, const T* k, const T* v, torch::Tensor& out) {
  T* result = out.zero_().data_ptr<T>();
  for (int64_t sequence = 0; sequence < shape.sequences; ++sequence) {
    std::vector<T> state(shape.keys * shape.values);
    for (int64_t step = 0; step < shape.length; ++step) {
      const int64_t row = shape.row(sequence, step);
      for (int64_t key = 0; key < shape.keys; ++key) {
        for (int64_t column = 0; column < shape.values; ++column) {
          T& sum = state[key * shape.values + column];
          sum += k[row * shape.keys + key] * v[row * shape.values + column];
          result[row * shape.values + column] += q[row * shape.keys + key] * sum;
        }
      }
    }
  }
}

torch::Tensor product(torch::Tensor q, torch::Tensor k, torch::Tensor v, bool reversed) {
  q = q.contiguous(), k = k.contiguous(), v = v.contiguous();
  auto out = torch::empty(v.sizes(), v.options());
  if (q.numel() == 0 || v.numel() == 0) return out.zero_();
  const Shape shape{q.size(0) * q.size(1), q.size(2), q.size(3), v.size(3), reversed};
  AT_DISPATCH_FLOATING_TYPES(q.scalar_type(), "causal_product", [&] {
    const auto run = q.is_cuda() ? product_cuda<scalar_t> : product_cpu<scalar_t>;
    run(shape, q.data_ptr<scalar_t>(), k.data_ptr<scalar_t>(), v.data_ptr<scalar_t>(), out);
  });
  return out;
}

void check(const torch::Tensor& q, const torch::Tensor& k, const torch::Tensor& v) {
  TORCH_CHECK_VALUE(q.dim() == 4 && q.sizes() == k.sizes(),
                    "q and k must both be [batch, heads, length, keys], not ", q.sizes(), " and ",
                    k.sizes());
  TORCH_CHECK_VALUE(v.dim() == 4 && v.sizes().slice(0, 3) == q.sizes().slice(0, 3),
                    "v must have the batch, heads and length of q, not ", v.sizes());
  const auto type = q.scalar_type();
  TORCH_CHECK_TYPE((type == torch::kFloat || type == torch::kDouble) && k.scalar_type() == type &&
                       v.scalar_type() == type,
                   "q, k and v must all be float32 or all be float64");
  TORCH_CHECK(q.device() == k.device() && q.device() == v.device(),
              "q, k and v must be on one device");
  TORCH_CHECK(q.is_cpu() || q.is_cuda(), "q must be on the CPU or a CUDA device");
}

torch::Tensor forward(const torch::Tensor& q, const torch::Tensor& k, const torch::Tensor& v) {
  check(q, k, v);
  return product(q, k, v, false);
}

std::vector<torch::Tensor> backward(const torch::Tensor& q, const torch::Tensor& k,
                                    const torch::Tensor& v, const torch::Tensor& grad) {
  check(q, k, v);
  check(v, grad, q);
  return {product(grad, v, k, false), product(v, grad, q, true), product(k, q, grad, true)};
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("forward", &forward, "The causal product of q, k and v.");
  m.def("backward", &backward, "The gradients for q, k and v.");
}
