#pragma once

#include <torch/extension.h>

// x is [batch, length, heads, dim] with any strides. cos and sin are contiguous [length, pairs].
struct RotaryShape {
  int64_t batch, length, heads, dim, pairs;
  int64_t stride[4];
  bool interleaved;

  // Each row has one work item per rotated pair, then one per feature that is only copied.
  C10_HOST_DEVICE int64_t items_per_row() const { return dim - pairs; }
  C10_HOST_DEVICE int64_t rows() const { return batch * length * heads; }
};

// `row` counts heads fastest, as the contiguous output does.
template <typename T, typename Real>
C10_HOST_DEVICE void rotate_item(const RotaryShape& shape, int64_t row, int64_t item, const T* x,
                                 const Real* cos, const Real* sin, Real direction, T* out) {
  const int64_t head = row % shape.heads;
  const int64_t position = row / shape.heads % shape.length;
  const int64_t sample = row / shape.heads / shape.length;
  x += sample * shape.stride[0] + position * shape.stride[1] + head * shape.stride[2];
  out += row * shape.dim;
  if (item >= shape.pairs) {
    out[item + shape.pairs] = x[(item + shape.pairs) * shape.stride[3]];
    return;
  }
  const int64_t first = shape.interleaved ? 2 * item : item;
  const int64_t second = shape.interleaved ? first + 1 : first + shape.pairs;
  const Real a = static_cast<Real>(x[first * shape.stride[3]]);
  const Real b = static_cast<Real>(x[second * shape.stride[3]]);
  const Real c = cos[position * shape.pairs + item];
  const Real s = sin[position * shape.pairs + item] * direction;
  out[first] = static_cast<T>(a * c - b * s);
  out[second] = static_cast<T>(a * s + b * c);
}

void rotate_cuda(const RotaryShape& shape, const torch::Tensor& x, const torch::Tensor& cos,
                 const torch::Tensor& sin, bool inverse, torch::Tensor& out);
