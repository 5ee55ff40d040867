// Each torch::linalg::NAME called at::linalg_NAME. They aren't templates here, because callers pass
// lists in braces, such as {0, 1}, whose type a template can't deduce.
#pragma once
#include <ATen/ATen.h>

#include <optional>
#include <string>

namespace cuda_build_ext_linalg {
using In = const at::Tensor&;
using Out = at::Tensor&;
using Text = c10::string_view;
using Number = const at::Scalar&;
using Dims = at::OptionalIntArrayRef;
using Dtype = std::optional<at::ScalarType>;
using Driver = std::optional<Text>;
using Real = std::optional<double>;
using Maybe = const std::optional<at::Tensor>&;
using Order = const std::optional<at::Scalar>&;

namespace functions {
#pragma push_macro("LINALG")
#undef LINALG
#define LINALG(name, parameters, ...) \
  inline decltype(auto) name parameters { return at::linalg_##name(__VA_ARGS__); }

LINALG(cholesky, (In a), a)
LINALG(cholesky_out, (Out r, In a), r, a)
LINALG(det, (In a), a)
LINALG(eig, (In a), a)
LINALG(eig_out, (Out r, Out s, In a), r, s, a)
LINALG(eigh, (In a, Text uplo), a, uplo)
LINALG(eigh_out, (Out r, Out s, In a, Text uplo), r, s, a, uplo)
LINALG(eigvals, (In a), a)
LINALG(eigvals_out, (Out r, In a), r, a)
LINALG(eigvalsh, (In a, Text uplo), a, uplo)
LINALG(eigvalsh_out, (Out r, In a, Text uplo), r, a, uplo)
LINALG(householder_product, (In a, In tau), a, tau)
LINALG(householder_product_out, (Out r, In a, In tau), r, a, tau)
LINALG(inv, (In a), a)
LINALG(inv_out, (Out r, In a), r, a)
LINALG(ldl_factor_ex, (In a, bool herm, bool check), a, herm, check)
LINALG(ldl_factor_ex_out, (Out r, Out s, Out t, In a, bool herm, bool check), r, s, t, a, herm, check)
LINALG(ldl_solve, (In a, In pivots, In b, bool herm), a, pivots, b, herm)
LINALG(ldl_solve_out, (Out r, In a, In pivots, In b, bool herm), r, a, pivots, b, herm)
LINALG(lstsq, (In a, In b, Real cond, Driver driver), a, b, cond, driver)
LINALG(lu, (In a, bool pivot = true), a, pivot)
LINALG(lu_out, (Out r, Out s, Out t, In a, bool pivot = true), r, s, t, a, pivot)
LINALG(lu_factor, (In a, bool pivot = true), a, pivot)
LINALG(lu_factor_out, (Out r, Out s, In a, bool pivot = true), r, s, a, pivot)
LINALG(matrix_exp, (In a), a)
LINALG(matrix_norm, (In a, Number p, at::IntArrayRef d, bool keep, Dtype t), a, p, d, keep, t)
LINALG(matrix_norm, (In a, std::string p, at::IntArrayRef d, bool keep, Dtype t), a, p, d, keep, t)
LINALG(matrix_power, (In a, int64_t n), a, n)
LINALG(matrix_rank, (In a, double tol, bool herm), a, tol, herm)
LINALG(matrix_rank, (In a, In tol, bool herm), a, tol, herm)
LINALG(matrix_rank, (In a, Real atol, Real rtol, bool herm), a, atol, rtol, herm)
LINALG(matrix_rank, (In a, Maybe atol, Maybe rtol, bool herm), a, atol, rtol, herm)
LINALG(matrix_rank_out, (Out r, In a, double tol, bool herm), r, a, tol, herm)
LINALG(matrix_rank_out, (Out r, In a, In tol, bool herm), r, a, tol, herm)
LINALG(matrix_rank_out, (Out r, In a, Real atol, Real rtol, bool herm), r, a, atol, rtol, herm)
LINALG(matrix_rank_out, (Out r, In a, Maybe atol, Maybe rtol, bool herm), r, a, atol, rtol, herm)
LINALG(multi_dot, (at::TensorList all), all)
LINALG(norm, (In a, Order p, Dims d, bool keep, Dtype t), a, p, d, keep, t)
LINALG(norm, (In a, std::string p, Dims d, bool keep, Dtype t), a, Text(p), d, keep, t)
LINALG(norm_out, (Out r, In a, Order p, Dims d, bool keep, Dtype t), r, a, p, d, keep, t)
LINALG(norm_out, (Out r, In a, std::string p, Dims d, bool keep, Dtype t), r, a, Text(p), d, keep, t)
LINALG(pinv, (In a, double rcond = 1e-15, bool herm = false), a, rcond, herm)
LINALG(pinv_out, (Out r, In a, double rcond = 1e-15, bool herm = false), r, a, rcond, herm)
LINALG(qr, (In a, Text mode = "reduced"), a, mode)
LINALG(qr_out, (Out r, Out s, In a, Text mode = "reduced"), r, s, a, mode)
LINALG(slogdet, (In a), a)
LINALG(slogdet_out, (Out r, Out s, In a), r, s, a)
LINALG(solve, (In a, In b, bool left), a, b, left)
LINALG(solve_out, (Out r, In a, In b, bool left), r, a, b, left)
LINALG(solve_ex, (In a, In b, bool left, bool check), a, b, left, check)
LINALG(solve_ex_out, (Out r, Out s, In a, In b, bool left, bool check), r, s, a, b, left, check)
LINALG(solve_triangular, (In a, In b, bool up, bool left, bool unit), a, b, up, left, unit)
LINALG(solve_triangular_out, (Out r, In a, In b, bool up, bool left, bool unit), r, a, b, up, left, unit)
LINALG(svd, (In a, bool full, Driver driver), a, full, driver)
LINALG(svd_out, (Out r, Out s, Out t, In a, bool full, Driver driver), r, s, t, a, full, driver)
LINALG(svdvals, (In a, Driver driver), a, driver)
LINALG(svdvals_out, (Out r, In a, Driver driver), r, a, driver)
LINALG(tensorinv, (In a, int64_t index), a, index)
LINALG(tensorinv_out, (Out r, In a, int64_t index), r, a, index)
LINALG(tensorsolve, (In a, In b, Dims d), a, b, d)
LINALG(tensorsolve_out, (Out r, In a, In b, Dims d), r, a, b, d)
LINALG(vector_norm, (In a, Number p, Dims d, bool keep, Dtype t), a, p, d, keep, t)
LINALG(vector_norm_out, (Out r, In a, Number p, Dims d, bool keep, Dtype t), r, a, p, d, keep, t)

// These took their result last, where ATen takes it first.
LINALG(matrix_norm_out, (In a, Number p, at::IntArrayRef d, bool keep, Dtype t, Out r), r, a, p, d, keep, t)
LINALG(matrix_norm_out, (In a, std::string p, at::IntArrayRef d, bool keep, Dtype t, Out r), r, a, p, d, keep, t)
LINALG(matrix_power_out, (In a, int64_t n, Out r), r, a, n)
LINALG(multi_dot_out, (at::TensorList all, Out r), r, all)
#pragma pop_macro("LINALG")

// These were older names for det and norm.
using at::linalg_det;
using at::linalg_norm;
using at::linalg_norm_out;
}  // namespace functions
}  // namespace cuda_build_ext_linalg

namespace torch::linalg {
using namespace cuda_build_ext_linalg::functions;
}
