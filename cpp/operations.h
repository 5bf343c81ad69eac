// What each instruction of a program computes. The interpreter runs these formulas on floats, and machine code is
// traced from them. The CUDA kernels are written from their text, with CUDA's function in place of each from `lane`.
#pragma once

#include "lane_math.h"

namespace falcon {

// Name, number of operands, and the value in terms of the operands a, b and c.
#define FALCON_OPERATIONS(X)                     \
    X(add, 2, a + b)                             \
    X(mul, 2, (a * b))                           \
    X(mul_add, 3, (a * b) + c)                   \
    X(mul_subtract, 3, c - a * b)                \
    X(recip, 1, 1.f / a)                         \
    X(sqrt, 1, lane::sqrt(a))                    \
    X(abs, 1, lane::fabs(a))                     \
    X(floor, 1, lane::floor(a))                  \
    X(min, 2, choose(b < a, b, a))               \
    X(max, 2, choose(a < b, b, a))               \
    X(select, 3, choose(a != 0.f, b, c))         \
    X(if_nonnegative, 3, choose(a >= 0.f, b, c)) \
    X(exp, 1, lane::exp(a))                      \
    X(log, 1, lane::log(a))                      \
    X(pow, 2, lane::pow(a, b))                   \
    X(sin, 1, lane::sin(a))                      \
    X(cos, 1, lane::cos(a))                      \
    X(atan2, 2, lane::atan2(a, b))               \
    X(tanh, 1, lane::tanh(a))                    \
    X(erf, 1, lane::erf(a))                      \
    X(erfc, 1, lane::erfc(a))                    \
    X(lookup, 2, table.at(a + b))

struct Table {
    const float* values;
    float last;

    // Written so that NaN, too, ends up inside the table.
    FALCON_INLINE float at(float index) const {
        const float positive = index > 0.f ? index : 0.f;
        return values[static_cast<int>(positive < last ? positive : last)];
    }
    lane::Traced at(const lane::Traced&) const { throw lane::Untraceable(); }
};

namespace op {
using lane::choose;

#define X(name, arity, formula)                                                                \
    struct name {                                                                              \
        static constexpr int kArity = arity;                                                   \
        template <class Real>                                                                  \
        static FALCON_INLINE Real of(Real a, [[maybe_unused]] Real b, [[maybe_unused]] Real c, \
                                     [[maybe_unused]] Table table) {                           \
            return formula;                                                                    \
        }                                                                                      \
    };
FALCON_OPERATIONS(X)
#undef X

#define X(name, arity, formula) name##_number,
enum { FALCON_OPERATIONS(X) };
#undef X
}  // namespace op

}  // namespace falcon
