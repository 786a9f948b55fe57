#include "scalar_math.h"

#include <cmath>
#include <cstdint>
#include <numbers>

namespace outsize {

double logarithm(double x) {
  int exponent;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < std::numbers::sqrt2 / 2) {
    mantissa *= 2;
    --exponent;
  }
  // log m = 2 atanh z, and |z| < 0.172.
  const double z = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int power = 19; power >= 1; power -= 2) series = series * z * z + 1.0 / power;
  return 2 * z * series + exponent * std::numbers::ln2;
}

void sine_cosine(double angle, double& sine, double& cosine) {
  // The head of pi / 2 is short, so its product with `quarters` is exact.
  constexpr double kHalfPiHead = 0x1.921fb5p+0;
  constexpr double kHalfPiTail = 0x1.110b4611a6263p-26;
  const double quarters = std::floor(angle * (2 / std::numbers::pi) + 0.5);
  const double rest = (angle - quarters * kHalfPiHead) - quarters * kHalfPiTail;
  double odd = 1, even = 1;
  for (int n = 14; n >= 2; n -= 2) {
    odd = 1 - odd * rest * rest * (1.0 / (n * (n + 1)));
    even = 1 - even * rest * rest * (1.0 / (n * (n - 1)));
  }
  const double by_quarter[] = {odd * rest, even, -odd * rest, -even};
  const auto quarter = static_cast<int64_t>(quarters);
  sine = by_quarter[quarter & 3];
  cosine = by_quarter[(quarter + 1) & 3];
}

}  // namespace outsize
