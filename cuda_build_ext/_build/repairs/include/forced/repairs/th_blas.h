// TH's BLAS calls for float and double on the CPU: ATen's operations, on views of column-major memory.
#pragma once
#include <ATen/ATen.h>

#include <cstdint>

namespace cuda_build_ext_th {
template <class T>
struct Blas {
  static at::Tensor view(const T* data, at::IntArrayRef sizes, at::IntArrayRef strides) {
    return at::from_blob(const_cast<T*>(data), sizes, strides, c10::CppTypeToScalarType<T>::value);
  }

  // TH took any step for one element, and any stride between columns for one column.
  static at::Tensor vector(const T* data, int64_t size, int64_t step) {
    return view(data, {size}, {size > 1 ? step : 1});
  }

  // The matrix of this shape, which is stored transposed unless `letter` is n.
  static at::Tensor matrix(const T* data, int64_t rows, int64_t columns, int64_t leading,
                           char letter = 'n') {
    if (!is_plain(letter)) return matrix(data, columns, rows, leading).t();
    return view(data, {rows, columns}, {1, columns > 1 ? leading : rows});
  }

  static bool is_plain(char letter) { return letter == 'n' || letter == 'N'; }

  static void gemm(char ta, char tb, int64_t m, int64_t n, int64_t k, T alpha, const T* a,
                   int64_t lda, const T* b, int64_t ldb, T beta, T* c, int64_t ldc) {
    matrix(c, m, n, ldc).addmm_(matrix(a, m, k, lda, ta), matrix(b, k, n, ldb, tb), beta, alpha);
  }

  static void gemv(char ta, int64_t m, int64_t n, T alpha, const T* a, int64_t lda, const T* x,
                   int64_t step_x, T beta, T* y, int64_t step_y) {
    if (m == 0 || n == 0) return;  // BLAS doesn't scale y then
    const int64_t rows = is_plain(ta) ? m : n, columns = is_plain(ta) ? n : m;
    vector(y, rows, step_y)
        .addmv_(matrix(a, rows, columns, lda, ta), vector(x, columns, step_x), beta, alpha);
  }

  static void ger(int64_t m, int64_t n, T alpha, const T* x, int64_t step_x, const T* y,
                  int64_t step_y, T* a, int64_t lda) {
    matrix(a, m, n, lda).addr_(vector(x, m, step_x), vector(y, n, step_y), 1, alpha);
  }

  static void axpy(int64_t n, T alpha, const T* x, int64_t step_x, T* y, int64_t step_y) {
    for (int64_t i = 0; i < n; ++i) y[i * step_y] += alpha * x[i * step_x];
  }

  static void copy(int64_t n, const T* x, int64_t step_x, T* y, int64_t step_y) {
    for (int64_t i = 0; i < n; ++i) y[i * step_y] = x[i * step_x];
  }
};
}  // namespace cuda_build_ext_th

#define THFloatBlas_gemm ::cuda_build_ext_th::Blas<float>::gemm
#define THFloatBlas_gemv ::cuda_build_ext_th::Blas<float>::gemv
#define THFloatBlas_ger ::cuda_build_ext_th::Blas<float>::ger
#define THFloatBlas_axpy ::cuda_build_ext_th::Blas<float>::axpy
#define THFloatBlas_copy ::cuda_build_ext_th::Blas<float>::copy
#define THDoubleBlas_gemm ::cuda_build_ext_th::Blas<double>::gemm
#define THDoubleBlas_gemv ::cuda_build_ext_th::Blas<double>::gemv
#define THDoubleBlas_ger ::cuda_build_ext_th::Blas<double>::ger
#define THDoubleBlas_axpy ::cuda_build_ext_th::Blas<double>::axpy
#define THDoubleBlas_copy ::cuda_build_ext_th::Blas<double>::copy
