// Compares TH's BLAS calls with the loops that define them. All values are small whole numbers, so
// the order of a sum doesn't matter.
#include <TH/THBlas.h>

#include <cmath>
#include <vector>

using Floats = std::vector<float>;

Floats numbers(int seed) {
  Floats all(40);
  for (int i = 0; i < 40; ++i) all[i] = (i * seed + 3) % 11 - 5;
  return all;
}

float element(const Floats& matrix, char letter, int leading, int row, int column) {
  return letter == 'n' ? matrix[row + column * leading] : matrix[column + row * leading];
}

extern "C" int value() {
  Floats a = numbers(3), b = numbers(5);
  for (char ta : {'n', 't'}) {
    for (char tb : {'n', 't'}) {
      for (int n : {1, 3}) {
        Floats c = numbers(7), expected = c;
        for (int i = 0; i < 2; ++i) {
          for (int j = 0; j < n; ++j) {
            float sum = 0;
            for (int k = 0; k < 4; ++k) sum += element(a, ta, 5, i, k) * element(b, tb, 6, k, j);
            expected[i + j * 7] = 2 * sum + 3 * c[i + j * 7];
          }
        }
        // With one column, TH ignored the stride between columns.
        THFloatBlas_gemm(ta, tb, 2, n, 4, 2, a.data(), 5, b.data(), 6, 3, c.data(), n > 1 ? 7 : 0);
        if (c != expected) return 1;
      }
    }
    Floats y = numbers(7), expected = y;
    const int rows = ta == 'n' ? 2 : 4, columns = 6 - rows;
    for (int i = 0; i < rows; ++i) {
      y[i * 3] = NAN;  // a beta of 0 means that y isn't read
      expected[i * 3] = 0;
      for (int k = 0; k < columns; ++k) expected[i * 3] += 2 * element(a, ta, 5, i, k) * b[k * 2];
    }
    THFloatBlas_gemv(ta, 2, 4, 2, a.data(), 5, b.data(), 2, 0, y.data(), 3);
    if (y != expected) return 2;
  }

  Floats c = numbers(7), expected = c;
  for (int i = 0; i < 2; ++i) {
    for (int j = 0; j < 4; ++j) expected[i + j * 5] += 2 * a[i * 3] * b[j * 2];
  }
  THFloatBlas_ger(2, 4, 2, a.data(), 3, b.data(), 2, c.data(), 5);
  if (c != expected) return 3;

  double x[] = {1, 0, 2}, y[2];
  THDoubleBlas_copy(2, x, 2, y, 1);
  THDoubleBlas_axpy(2, 2.5, x, 2, y, 1);
  return y[1];
}
