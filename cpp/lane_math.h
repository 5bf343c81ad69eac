// Single-precision functions without branches or calls, so that a loop over them vectorises, which libm's do not.
// Each reduces its argument to a short interval and sums a Taylor series there, to a few units in the last place.
// `Real` is float or `Traced`.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "traced.h"

#define FALCON_INLINE inline __attribute__((always_inline))

namespace falcon::lane {

using std::erf, std::erfc, std::fabs, std::floor, std::sqrt;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kPi = 3.14159265358979f;
// Adding this rounds a float to an integer, and leaves that integer in the low bits of the sum.
constexpr float kRounder = 1.5f * (1 << 23);
constexpr std::uint32_t kSignBit = 0x80000000u;

template <class To, class From>
FALCON_INLINE To bit_cast(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

FALCON_INLINE std::uint32_t bits_of(float x) { return bit_cast<std::uint32_t>(x); }
FALCON_INLINE float from_bits(std::uint32_t bits) { return bit_cast<float>(bits); }
FALCON_INLINE float from_integer(std::uint32_t bits) { return static_cast<float>(bit_cast<std::int32_t>(bits)); }
FALCON_INLINE float choose(bool condition, float yes, float no) { return condition ? yes : no; }

// x, negated where the highest of these bits is set.
template <class Real, class Bits>
FALCON_INLINE Real flip(Real x, Bits sign) {
    return from_bits(bits_of(x) ^ (sign & kSignBit));
}

template <class Real, class... Higher>
FALCON_INLINE Real horner(Real x, float constant, Higher... higher) {
    if constexpr (sizeof...(higher) == 0) {
        return constant;
    } else {
        return constant + x * horner(x, higher...);
    }
}

template <class Real>
FALCON_INLINE Real exp(Real x) {
    const Real rounded = x * 1.44269504f + kRounder;
    const Real n = rounded - kRounder;
    const Real r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact times n
    const Real series = horner(r, 1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
    const Real result = series * from_bits((bits_of(rounded) + 127u) << 23u);
    // Results stop well short of the subnormal numbers, which are slow to multiply on many processors.
    return choose(x < -80.f, 0.f, choose(x > 88.f, kInfinity, result));
}

template <class Real>
FALCON_INLINE Real log(Real x) {
    // x = 2^n m with m between 1/sqrt(2) and sqrt(2), and ln m = 2 artanh((m - 1) / (m + 1)).
    const auto exponent = (bits_of(x) - bits_of(0.70710678f)) & 0xff800000u;
    const Real m = from_bits(bits_of(x) - exponent);
    const Real s = (m - 1.f) / (m + 1.f);
    const Real result =
        from_integer(exponent) * (0.69314718f / (1 << 23)) + s * horner(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
    return choose(x > 0.f, choose(x < kInfinity, result, x), choose(x == 0.f, -kInfinity, kNaN));
}

// sin(x + quarters * pi / 2)
template <class Real>
FALCON_INLINE Real shifted_sin(Real x, std::uint32_t quarters) {
    const Real rounded = x * (2 / kPi) + kRounder;
    const Real n = rounded - kRounder;
    const Real r = ((x - n * 1.5703125f) - n * 4.83751297e-4f) - n * 7.54978995e-8f;  // pi / 2 in three parts
    const Real square = r * r;
    const Real sine = r * horner(square, 1.f, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880);
    const Real cosine = horner(square, 1.f, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320, -1.f / 3628800);
    const auto quadrant = bits_of(rounded) + quarters;
    const Real result = flip(choose(from_integer(quadrant & 1u) != 0.f, cosine, sine), quadrant << 30u);
    return choose(fabs(x) < 1e5f, result, kNaN);  // beyond this a float no longer holds the phase
}

template <class Real>
FALCON_INLINE Real sin(Real x) {
    return shifted_sin(x, 0);
}

template <class Real>
FALCON_INLINE Real cos(Real x) {
    return shifted_sin(x, 1);
}

template <class Real>
FALCON_INLINE Real atan2(Real y, Real x) {
    const Real across = fabs(y), along = fabs(x);
    const auto steep = along < across;
    const Real low = choose(steep, along, across), high = choose(steep, across, along);
    const auto diagonal = low > 0.41421356f * high;  // past pi / 8, measure from pi / 4
    const Real denominator = choose(diagonal, low + high, high);
    const Real t = choose(diagonal, low - high, low) / choose(denominator == 0.f, 1.f, denominator);
    const Real octant = choose(diagonal, kPi / 4, 0.f) + t * horner(t * t, 1.f, -1.f / 3, 1.f / 5, -1.f / 7, 1.f / 9,
                                                                    -1.f / 11, 1.f / 13, -1.f / 15, 1.f / 17);
    const Real quadrant = choose(steep, kPi / 2 - octant, octant);
    return flip(choose(x < 0.f, kPi - quadrant, quadrant), bits_of(y));
}

template <class Real>
FALCON_INLINE Real tanh(Real x) {
    const Real series = x * horner(x * x, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835);
    const Real far = 1.f - 2.f / (exp(2.f * x) + 1.f);
    return choose(fabs(x) < 0.25f, series, far);
}

template <class Real>
FALCON_INLINE Real pow(Real x, Real y) {
    const Real size = exp(y * log(fabs(x)));
    const Real parity = y - 2.f * floor(0.5f * y);
    const Real of_negative = choose(parity == 0.f, size, choose(parity == 1.f, -1.f * size, kNaN));
    return choose(y == 0.f, 1.f, choose(x < 0.f, of_negative, size));
}

}  // namespace falcon::lane
