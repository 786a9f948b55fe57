// Element-wise functions of one operand, each with its slope. elementwise.h lists and applies them.
#pragma once

#include "simd/simd.h"

namespace outsize::OUTSIZE_ISA {

// By Horner's rule. The highest power's coefficient comes first.
template <class... Floats>
OUTSIZE_INLINE F32 polynomial(F32 x, float first, Floats... others) {
  F32 sum = splat(first);
  ((sum = fma(sum, x, splat(others))), ...);
  return sum;
}

OUTSIZE_INLINE F32 sigmoid(F32 x) { return splat(1) / (splat(1) + exp(x * splat(-1))); }

// Near zero it is a series, since the closed form cancels there.
OUTSIZE_INLINE F32 tanh(F32 x) {
  const F32 near = x * polynomial(x * x, 62 / 2835.f, -17 / 315.f, 2 / 15.f, -1 / 3.f, 1.f);
  return if_less(abs(x), splat(0.3f), near, splat(1) - splat(2) / (exp(x + x) + splat(1)));
}

// log(1 + x) for x from 0 to 1, as 2 atanh(x / (2 + x)).
OUTSIZE_INLINE F32 log_one_plus(F32 x) {
  const F32 z = x / (x + splat(2));
  return z * polynomial(z * z, 2 / 13.f, 2 / 11.f, 2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f, 2.f);
}

// The normal distribution's, by Abramowitz and Stegun's 7.1.26.
OUTSIZE_INLINE F32 normal_cdf(F32 x) {
  const F32 t = splat(1) / fma(abs(x), splat(0.23164189f), splat(1));
  const F32 tail = t * exp(x * x * splat(-0.5f)) *
                   polynomial(t, 0.53070271f, -0.72657601f, 0.71070687f, -0.14224837f, 0.12741480f);
  return if_less(x, zero(), tail, splat(1) - tail);
}

struct Sigmoid {
  static constexpr char kName[] = "sigmoid";
  static OUTSIZE_INLINE F32 value(F32 x, const float*) { return sigmoid(x); }
  static OUTSIZE_INLINE F32 slope(F32 x, const float*) {
    return sigmoid(x) * (splat(1) - sigmoid(x));
  }
};

struct Silu {
  static constexpr char kName[] = "silu";
  static OUTSIZE_INLINE F32 value(F32 x, const float*) {
    return x / (splat(1) + exp(x * splat(-1)));
  }
  static OUTSIZE_INLINE F32 slope(F32 x, const float*) {
    return sigmoid(x) * fma(x, splat(1) - sigmoid(x), splat(1));
  }
};

struct Softplus {
  static constexpr char kName[] = "softplus";
  static OUTSIZE_INLINE F32 value(F32 x, const float*) {
    return max(zero(), x) + log_one_plus(exp(abs(x) * splat(-1)));
  }
  static OUTSIZE_INLINE F32 slope(F32 x, const float*) { return sigmoid(x); }
};

struct Exp {
  static constexpr char kName[] = "exp";
  static OUTSIZE_INLINE F32 value(F32 x, const float*) { return exp(x); }
  static OUTSIZE_INLINE F32 slope(F32 x, const float*) { return exp(x); }
};

struct Gelu {
  static constexpr char kName[] = "gelu";
  static OUTSIZE_INLINE F32 value(F32 x, const float*) {
    return x * sigmoid(x * polynomial(x * x, 0.07135481627f, 1.5957691216f));
  }
  static OUTSIZE_INLINE F32 slope(F32 x, const float*) {
    const F32 open = sigmoid(x * polynomial(x * x, 0.07135481627f, 1.5957691216f));
    const F32 rate = polynomial(x * x, 0.2140644488f, 1.5957691216f);
    return open * fma(x * rate, splat(1) - open, splat(1));
  }
};

struct GeluErf {
  static constexpr char kName[] = "gelu_erf";
  static OUTSIZE_INLINE F32 value(F32 x, const float*) { return x * normal_cdf(x); }
  static OUTSIZE_INLINE F32 slope(F32 x, const float*) {
    return fma(x * splat(0.39894228f), exp(x * x * splat(-0.5f)), normal_cdf(x));
  }
};

struct SquaredRelu {
  static constexpr char kName[] = "squared_relu";
  static OUTSIZE_INLINE F32 value(F32 x, const float*) { return max(zero(), x) * max(zero(), x); }
  static OUTSIZE_INLINE F32 slope(F32 x, const float*) { return max(zero(), x + x); }
};

struct SignedSqrt {
  static constexpr char kName[] = "signed_sqrt";
  static OUTSIZE_INLINE F32 value(F32 x, const float*) {
    const F32 root = sqrt(max(splat(1e-6f), abs(x)));
    return if_less(x, zero(), zero() - root, if_less(zero(), x, root, x));
  }
  static OUTSIZE_INLINE F32 slope(F32 x, const float*) {
    return if_less(abs(x), splat(1e-6f), zero(), splat(0.5f) / sqrt(abs(x)));
  }
};

struct ClipFactor {
  static constexpr char kName[] = "clip_factor";
  static OUTSIZE_INLINE F32 value(F32 x, const float* limit) {
    return min(splat(1), splat(*limit) / (sqrt(max(splat(1e-30f), x)) + splat(1e-6f)));
  }
  static OUTSIZE_INLINE F32 slope(F32 x, const float* limit) {
    const F32 root = sqrt(max(splat(1e-30f), x)), factor = value(x, limit);
    return if_less(factor, splat(1), splat(-0.5f) * factor / (root * (root + splat(1e-6f))),
                   zero());
  }
};

struct Softcap {
  static constexpr char kName[] = "softcap";
  static OUTSIZE_INLINE F32 value(F32 x, const float* cap) {
    return tanh(x / splat(*cap)) * splat(*cap);
  }
  static OUTSIZE_INLINE F32 slope(F32 x, const float* cap) {
    const F32 bent = tanh(x / splat(*cap));
    return splat(1) - bent * bent;
  }
};

struct Offset {
  static constexpr char kName[] = "offset";
  static OUTSIZE_INLINE F32 value(F32 x, const float* term) { return x + splat(*term); }
  static OUTSIZE_INLINE F32 slope(F32, const float*) { return splat(1); }
};

}  // namespace outsize::OUTSIZE_ISA
