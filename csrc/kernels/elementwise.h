// Element-wise functions of two operands, each of which may be broadcast. ops/elementwise.py
// declares them. To add one, write a struct like these, and list it in `elementwise`.
#pragma once

#include "kernels/kernels.h"
#include "kernels/loops.h"
#include "kernels/unary.h"

namespace outsize::OUTSIZE_ISA {

// The gradients of a function's two operands.
struct Slopes {
  F32 x, y;
};

struct Add {
  static constexpr char kName[] = "add";
  static OUTSIZE_INLINE F32 value(F32 x, F32 y, const float* factor) {
    return x + y * splat(*factor);
  }
};

struct Scale {
  static constexpr char kName[] = "scale";
  static OUTSIZE_INLINE F32 value(F32, F32 y, const float* factor) { return y * splat(*factor); }
};

struct Multiply {
  static constexpr char kName[] = "multiply";
  static OUTSIZE_INLINE F32 value(F32 x, F32 y, const float*) { return x * y; }
  static OUTSIZE_INLINE Slopes slopes(F32 x, F32 y, F32 gradient, const float*) {
    return {gradient * y, gradient * x};
  }
};

struct Divide {
  static constexpr char kName[] = "divide";
  static OUTSIZE_INLINE F32 value(F32 x, F32 y, const float*) { return x / y; }
  static OUTSIZE_INLINE Slopes slopes(F32 x, F32 y, F32 gradient, const float*) {
    return {gradient / y, zero() - gradient / y * (x / y)};
  }
};

struct Maximum {
  static constexpr char kName[] = "maximum";
  static OUTSIZE_INLINE F32 value(F32 x, F32 y, const float*) { return if_less(x, y, y, x); }
  static OUTSIZE_INLINE Slopes slopes(F32 x, F32 y, F32 gradient, const float*) {
    return {if_less(x, y, zero(), gradient), if_less(x, y, gradient, zero())};
  }
};

struct Minimum {
  static constexpr char kName[] = "minimum";
  static OUTSIZE_INLINE F32 value(F32 x, F32 y, const float*) { return if_less(y, x, y, x); }
  static OUTSIZE_INLINE Slopes slopes(F32 x, F32 y, F32 gradient, const float*) {
    return {if_less(y, x, zero(), gradient), if_less(y, x, gradient, zero())};
  }
};

// The two factors of a gated unit, and what the first is divided by.
struct Gated {
  F32 gate, up, divisor;

  OUTSIZE_INLINE Gated(F32 given_gate, F32 given_up, const float* constants)
      : gate(given_gate), up(given_up) {
    const float steepness = constants[0], limit = constants[1], cubic = constants[2];
    if (limit > 0) {  // These orders keep NaN.
      gate = min(splat(limit), gate);
      up = min(splat(limit), max(splat(-limit), up)) + splat(1);
    }
    const F32 bent = cubic ? fma(gate * gate * splat(cubic), gate, gate) : gate;
    divisor = splat(1) + exp(bent * splat(-steepness));
  }
};

struct Glu {
  static constexpr char kName[] = "glu";
  static OUTSIZE_INLINE F32 value(F32 gate, F32 up, const float* constants) {
    const Gated unit(gate, up, constants);
    return unit.gate / unit.divisor * unit.up;
  }
  static OUTSIZE_INLINE Slopes slopes(F32 gate, F32 up, F32 gradient, const float* constants) {
    const Gated unit(gate, up, constants);
    const F32 limit = splat(constants[1] > 0 ? constants[1] : kInfinity);
    const F32 open = splat(1) / unit.divisor, gated = gradient * open;
    F32 rate = splat(constants[0]);
    if (constants[2]) rate = rate * fma(unit.gate * unit.gate, splat(3 * constants[2]), splat(1));
    const F32 bend = fma(unit.gate * rate, splat(1) - open, splat(1));
    return {if_less(limit, gate, zero(), gated * unit.up * bend),
            if_less(limit, abs(up), zero(), gated * unit.gate)};
  }
};

struct ClampedGlu {
  static constexpr char kName[] = "clamped_glu";
  static OUTSIZE_INLINE F32 clamped(F32 up, float limit) {
    return min(splat(limit), max(splat(-limit), up));
  }
  static OUTSIZE_INLINE F32 value(F32 gate, F32 up, const float* limit) {
    return Silu::value(min(splat(*limit), gate), limit) * clamped(up, *limit);
  }
  static OUTSIZE_INLINE Slopes slopes(F32 gate, F32 up, F32 gradient, const float* limit) {
    const F32 bound = splat(*limit);
    return {if_less(bound, gate, zero(), gradient * clamped(up, *limit) * Silu::slope(gate, limit)),
            if_less(bound, abs(up), zero(), gradient * Silu::value(min(bound, gate), limit))};
  }
};

struct SoftcappedGlu {
  static constexpr char kName[] = "softcapped_glu";
  static OUTSIZE_INLINE F32 value(F32 gate, F32 up, const float* caps) {
    return Softcap::value(gate, caps) * sigmoid(gate) * Softcap::value(up, caps + 1);
  }
  static OUTSIZE_INLINE Slopes slopes(F32 gate, F32 up, F32 gradient, const float* caps) {
    const F32 open = sigmoid(gate), capped = Softcap::value(gate, caps), gated = gradient * open;
    const F32 bend = fma(capped, splat(1) - open, Softcap::slope(gate, caps));
    return {gated * bend * Softcap::value(up, caps + 1),
            gated * capped * Softcap::slope(up, caps + 1)};
  }
};

struct SigmoidGate {
  static constexpr char kName[] = "sigmoid_gate";
  static OUTSIZE_INLINE F32 value(F32 gate, F32 x, const float*) { return sigmoid(gate) * x; }
  static OUTSIZE_INLINE Slopes slopes(F32 gate, F32 x, F32 gradient, const float*) {
    const F32 open = sigmoid(gate), gated = gradient * open;
    return {gated * x * (splat(1) - open), gated};
  }
};

// A function of unary.h, as one of its second operand.
template <class Function>
struct Unary {
  static constexpr const char* kName = Function::kName;
  static OUTSIZE_INLINE F32 value(F32, F32 y, const float* constants) {
    return Function::value(y, constants);
  }
  static OUTSIZE_INLINE Slopes slopes(F32, F32 y, F32 gradient, const float* constants) {
    return {zero(), gradient * Function::slope(y, constants)};
  }
};

// Out of line, so that the matmuls' many epilogues do not each grow by these.
__attribute__((noinline)) inline F32 rarely_gated(const Gating& gating, F32 gate, F32 up) {
  if (gating.function == Gating::kClampedGlu) return ClampedGlu::value(gate, up, gating.constants);
  if (gating.function == Gating::kSquaredRelu) return SquaredRelu::value(up, gating.constants);
  return SoftcappedGlu::value(gate, up, gating.constants);
}

OUTSIZE_INLINE F32 gated(const Gating& gating, F32 gate, F32 up) {
  return __builtin_expect(gating.function == Gating::kGlu, 1)
             ? Glu::value(gate, up, gating.constants)
             : rarely_gated(gating, gate, up);
}

// Calls body(load, store) for each vector of columns in each row. Those two take a matrix.
template <class Body>
void parallel_elements(Team& team, int64_t rows, int64_t columns, const Body& body) {
  constexpr int64_t kRun = 4096;
  const int64_t runs = ceil_div(columns, kRun);
  if (runs == 0) return;
  parallel_rows(team, rows * runs, lesser(columns, kRun), [&](int64_t item) {
    const int64_t row = item / runs, begin = item % runs * kRun,
                  end = lesser(columns, begin + kRun);
    const Body own = body;  // A copy stays in registers, whatever is stored.
    for (int64_t i = begin; i < end; i += kLanes) {
      const auto load = [=](const Strided& from) {
        const float* start = from.data + row * from.row_step;
        return from.column_step ? load_first(start + i, end - i) : splat(*start);
      };
      own(load, [=](const Strided& to, F32 values) {
        store_first(to.data + row * to.row_step + i, end - i, values);
      });
    }
  });
}

// False if it is asked for a gradient that the function lacks.
template <class Function>
bool apply(Team& team, const ElementwiseArgs& args) {
  if (!args.gradient.data) {
    parallel_elements(team, args.rows, args.columns, [args](auto load, auto store) {
      store(args.out, Function::value(load(args.x), load(args.y), args.constants));
    });
    return true;
  }
  if constexpr (requires { &Function::slopes; }) {
    parallel_elements(team, args.rows, args.columns, [args](auto load, auto store) {
      const Slopes slopes =
          Function::slopes(load(args.x), load(args.y), load(args.gradient), args.constants);
      store(args.out, slopes.x);
      store(args.y_gradient, slopes.y);
    });
    return true;
  }
  return false;
}

template <class... Functions>
bool apply_named(Team& team, const char* name, const ElementwiseArgs& args) {
  return ((__builtin_strcmp(name, Functions::kName) == 0 && apply<Functions>(team, args)) || ...);
}

template <class... Functions>
bool apply_unary(Team& team, const char* name, const ElementwiseArgs& args) {
  return apply_named<Unary<Functions>...>(team, name, args);
}

inline bool elementwise(Team& team, const char* name, const ElementwiseArgs& args) {
  return apply_named<Add, Scale, Multiply, Divide, Maximum, Minimum, Glu, ClampedGlu, SoftcappedGlu,
                     SigmoidGate>(team, name, args) ||
         apply_unary<Sigmoid, Silu, Softplus, Exp, Gelu, GeluErf, SquaredRelu, SignedSqrt, Softcap,
                     Offset, ClipFactor>(team, name, args);
}

// These two are for native callers, whose operands are flat arrays.
inline Strided flat(const float* values) { return {const_cast<float*>(values), 0, 1}; }

inline void add_scaled(Team& team, const float* x, const float* y, float factor, int64_t count,
                       float* out) {
  const ElementwiseArgs args = {{factor}, 1, count, flat(x ? x : y), flat(y), flat(out)};
  x ? apply<Add>(team, args) : apply<Scale>(team, args);
}

}  // namespace outsize::OUTSIZE_ISA
