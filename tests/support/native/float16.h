// 16-bit floats from first principles, for the stand-ins. Shares nothing with the kernels.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

template <int kFractionBits>
struct Float16 {
  static constexpr int kOne = 1 << kFractionBits;
  static constexpr int kInfinity = 0x8000 - kOne;
  static constexpr int kMinExponent = 2 - (1 << (14 - kFractionBits));

  uint16_t bits;

  static Float16 Round(double value) {
    if (std::isnan(value)) return {0x7fff};
    const double size = std::fabs(value);
    const int exponent = std::clamp(std::ilogb(size), kMinExponent, 2 - kMinExponent);
    const double steps = std::nearbyint(std::ldexp(size, kFractionBits - exponent));
    const int code = std::min<double>((exponent - kMinExponent) * kOne + steps, kInfinity);
    return {static_cast<uint16_t>(code | (std::signbit(value) ? 0x8000 : 0))};
  }

  double Value() const {
    const int code = bits & 0x7fff, field = std::max(code / kOne - 1, 0);
    const double size = code > kInfinity ? NAN
                        : code == kInfinity
                            ? INFINITY
                            : std::ldexp(code - field * kOne, field + kMinExponent - kFractionBits);
    return bits & 0x8000 ? -size : size;
  }
};

using Half = Float16<10>;
using BrainFloat = Float16<7>;
