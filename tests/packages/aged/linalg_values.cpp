// Calls each function of torch::linalg, as the repair has it and as OLD_HEADER had it.
#include <ATen/NamedTensorUtils.h>
#include <ATen/cudnn/Exceptions.h>
#include <torch/types.h>

#define linalg old_linalg
#include OLD_HEADER
#undef linalg

using torch::Tensor;

static std::string differing;
static int compared;

bool same(const Tensor& x, const Tensor& y) { return x.dtype() == y.dtype() && x.equal(y); }
template <class... T>
bool same(const std::tuple<T...>& x, const std::tuple<T...>& y) {
  const auto with_x = [&](const auto&... xs) {
    return std::apply([&](const auto&... ys) { return (same(xs, ys) && ...); }, y);
  };
  return std::apply(with_x, x);
}

// Results go into tensors that are new for each call: r, s and t are real, z and w complex, i and j
// of int, and n of int64.
struct Results {
  static Tensor empty(torch::Dtype type) { return torch::empty({0}, type); }
  Tensor r = empty(torch::kDouble), s = empty(torch::kDouble), t = empty(torch::kDouble);
  Tensor z = empty(torch::kComplexDouble), w = empty(torch::kComplexDouble);
  Tensor i = empty(torch::kInt), j = empty(torch::kInt), n = empty(torch::kLong);
};

#define CALL(space, o_, ...) [&](Results& o) -> decltype(auto) { return torch::space::__VA_ARGS__; }(o_)
#define COMPARE(...)                                                                   \
  {                                                                                    \
    Results x, y;                                                                      \
    ++compared;                                                                        \
    if (!same(CALL(linalg, x, __VA_ARGS__), CALL(old_linalg, y, __VA_ARGS__)) ||       \
        !same(x.r, y.r))                                                               \
      differing += #__VA_ARGS__ "\n";                                                  \
  }

extern "C" const char* report() {
  const Tensor a = torch::tensor({{4.0, 1.0}, {1.0, 3.0}}, torch::kDouble);
  const Tensor b = torch::tensor({{1.0, 2.0}, {7.0, 5.0}}, torch::kDouble);
  const Tensor v = b[1], tol = v[1], pivots = torch::tensor({1, 2}, torch::kInt);
  const std::optional<Tensor> some = tol, no_tensor;
  const std::optional<double> five = 5.0, no_number;
  const auto none = std::nullopt;
  const auto real = torch::kDouble;

  COMPARE(cholesky(a)) COMPARE(cholesky_out(o.r, a))
  COMPARE(det(b)) COMPARE(linalg_det(b))
  COMPARE(eig(b)) COMPARE(eig_out(o.z, o.w, b))
  COMPARE(eigh(b, "U")) COMPARE(eigh_out(o.r, o.s, b, "U"))
  COMPARE(eigvals(b)) COMPARE(eigvals_out(o.z, b))
  COMPARE(eigvalsh(b, "U")) COMPARE(eigvalsh_out(o.r, b, "U"))
  COMPARE(householder_product(b, v)) COMPARE(householder_product_out(o.r, b, v))
  COMPARE(inv(b)) COMPARE(inv_out(o.r, b))
  COMPARE(ldl_factor_ex(a, true, false)) COMPARE(ldl_factor_ex_out(o.r, o.i, o.j, a, true, false))
  COMPARE(ldl_solve(a, pivots, b, true)) COMPARE(ldl_solve_out(o.r, a, pivots, b, true))
  COMPARE(lstsq(a, b, 0.9, "gelsd"))
  COMPARE(lu(b)) COMPARE(lu_out(o.r, o.s, o.t, b))
  COMPARE(lu_factor(b)) COMPARE(lu_factor_out(o.r, o.i, b))
  COMPARE(matrix_exp(b))
  COMPARE(matrix_norm(b, 1, {1, 0}, true, none)) COMPARE(matrix_norm(b, "nuc", {0, 1}, true, real))
  COMPARE(matrix_norm_out(b, 1, {1, 0}, true, none, o.r))
  COMPARE(matrix_norm_out(b, "nuc", {0, 1}, true, none, o.r))
  COMPARE(matrix_power(b, 3)) COMPARE(matrix_power_out(b, 3, o.r))
  COMPARE(matrix_rank(b, 5.0, false)) COMPARE(matrix_rank_out(o.n, b, 5.0, false))
  COMPARE(matrix_rank(b, tol, false)) COMPARE(matrix_rank_out(o.n, b, tol, false))
  COMPARE(matrix_rank(b, five, no_number, false))
  COMPARE(matrix_rank_out(o.n, b, five, no_number, false))
  COMPARE(matrix_rank(b, some, no_tensor, false))
  COMPARE(matrix_rank_out(o.n, b, some, no_tensor, false))
  COMPARE(multi_dot({a, b, b})) COMPARE(multi_dot_out({a, b, b}, o.r))
  COMPARE(norm(b, 1, {1}, true, none)) COMPARE(norm_out(o.r, b, 1, {1}, true, none))
  COMPARE(norm(b, "nuc", none, true, none)) COMPARE(norm_out(o.r, b, "nuc", none, true, none))
  COMPARE(linalg_norm(b, 1, {1}, true, none)) COMPARE(linalg_norm_out(o.r, b, 1, {1}, true, none))
  COMPARE(pinv(b)) COMPARE(pinv(b, 0.9)) COMPARE(pinv_out(o.r, b))
  COMPARE(qr(b)) COMPARE(qr(b, "r")) COMPARE(qr_out(o.r, o.s, b))
  COMPARE(slogdet(b)) COMPARE(slogdet_out(o.r, o.s, b))
  COMPARE(solve(a, b, false)) COMPARE(solve_out(o.r, a, b, false))
  COMPARE(solve_ex(a, b, false, true)) COMPARE(solve_ex_out(o.r, o.i, a, b, false, true))
  COMPARE(solve_triangular(b, a, true, false, false))
  COMPARE(solve_triangular(b, a, false, false, true))
  COMPARE(solve_triangular_out(o.r, b, a, true, false, false))
  COMPARE(solve_triangular_out(o.r, b, a, false, false, true))
  COMPARE(svd(b, true, none)) COMPARE(svd_out(o.r, o.s, o.t, b, true, none))
  COMPARE(svdvals(b, none)) COMPARE(svdvals_out(o.r, b, none))
  COMPARE(tensorinv(b, 1)) COMPARE(tensorinv_out(o.r, b, 1))
  COMPARE(tensorsolve(b, v, none)) COMPARE(tensorsolve_out(o.r, b, v, none))
  COMPARE(vector_norm(b, 3, {0}, true, none)) COMPARE(vector_norm_out(o.r, b, 3, {0}, true, none))

  differing += std::to_string(compared) + " compared";
  return differing.c_str();
}
