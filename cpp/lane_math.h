// Single-precision functions without branches or calls, so that a loop over them vectorises, which libm's do not.
// Each reduces its argument to a short interval and sums a Taylor series there, to a few units in the last place.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#define FALCON_INLINE inline __attribute__((always_inline))

namespace falcon::lane {

using std::erf, std::erfc, std::fabs, std::floor, std::sqrt;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kPi = 3.14159265358979f;
// Adding this rounds a float to an integer, and leaves that integer in the low bits of the sum.
constexpr float kRounder = 1.5f * (1 << 23);

template <class To, class From>
FALCON_INLINE To bit_cast(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

FALCON_INLINE float horner(float, float constant) { return constant; }

template <class... Higher>
FALCON_INLINE float horner(float x, float constant, Higher... higher) {
    return constant + x * horner(x, higher...);
}

FALCON_INLINE float exp(float x) {
    const float rounded = x * 1.44269504f + kRounder;
    const float n = rounded - kRounder;
    const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact times n
    const float series = horner(r, 1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
    const float result = series * bit_cast<float>((bit_cast<std::uint32_t>(rounded) + 127) << 23);
    // Results stop well short of the subnormal numbers, which are slow to multiply on many processors.
    return x < -80.f ? 0.f : x > 88.f ? kInfinity : result;
}

FALCON_INLINE float log(float x) {
    // x = 2^n m with m between 1/sqrt(2) and sqrt(2), and ln m = 2 artanh((m - 1) / (m + 1)).
    const std::uint32_t bits = bit_cast<std::uint32_t>(x);
    const std::uint32_t exponent = (bits - bit_cast<std::uint32_t>(0.70710678f)) & 0xff800000u;
    const float m = bit_cast<float>(bits - exponent);
    const float s = (m - 1.f) / (m + 1.f);
    const float result = static_cast<float>(bit_cast<std::int32_t>(exponent)) * (0.69314718f / (1 << 23)) +
                         s * horner(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
    const float finite = x < kInfinity ? result : x;
    return x > 0.f ? finite : x == 0.f ? -kInfinity : kNaN;
}

// sin(x + quarters * pi / 2)
FALCON_INLINE float shifted_sin(float x, std::uint32_t quarters) {
    const float rounded = x * (2 / kPi) + kRounder;
    const float n = rounded - kRounder;
    const float r = ((x - n * 1.5703125f) - n * 4.83751297e-4f) - n * 7.54978995e-8f;  // pi / 2 in three parts
    const float sine = r * horner(r * r, 1.f, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880);
    const float cosine = horner(r * r, 1.f, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320, -1.f / 3628800);
    const std::uint32_t quadrant = bit_cast<std::uint32_t>(rounded) + quarters;
    const float size = quadrant & 1 ? cosine : sine;
    const float result = quadrant & 2 ? -size : size;
    return std::fabs(x) < 1e5f ? result : kNaN;  // beyond this a float no longer holds the phase
}

FALCON_INLINE float sin(float x) { return shifted_sin(x, 0); }
FALCON_INLINE float cos(float x) { return shifted_sin(x, 1); }

FALCON_INLINE float atan2(float y, float x) {
    const float across = std::fabs(y), along = std::fabs(x);
    const bool steep = across > along;
    const float low = steep ? along : across, high = steep ? across : along;
    const bool diagonal = low > 0.41421356f * high;  // past pi / 8, measure from pi / 4
    const float denominator = diagonal ? low + high : high;
    const float t = (diagonal ? low - high : low) / (denominator == 0.f ? 1.f : denominator);
    const float octant = (diagonal ? kPi / 4 : 0.f) + t * horner(t * t, 1.f, -1.f / 3, 1.f / 5, -1.f / 7, 1.f / 9,
                                                                 -1.f / 11, 1.f / 13, -1.f / 15, 1.f / 17);
    const float quadrant = steep ? kPi / 2 - octant : octant;
    return std::copysign(x < 0.f ? kPi - quadrant : quadrant, y);
}

FALCON_INLINE float tanh(float x) {
    const float series = x * horner(x * x, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835);
    const float far = 1.f - 2.f / (exp(2.f * x) + 1.f);
    return std::fabs(x) < 0.25f ? series : far;
}

FALCON_INLINE float pow(float x, float y) {
    const float size = exp(y * log(std::fabs(x)));
    const float parity = y - 2.f * std::floor(0.5f * y);
    const float of_negative = parity == 0.f ? size : parity == 1.f ? -size : kNaN;
    return y == 0.f ? 1.f : x < 0.f ? of_negative : size;
}

}  // namespace falcon::lane
