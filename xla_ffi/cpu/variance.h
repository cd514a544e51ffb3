// From a row's sums to its statistics. A `Number` holds one row's value, or those of four rows.
#pragma once

#include <cfloat>

#include "common/calls.h"

namespace deepnorm::cpu {
namespace {

// Whether the mean is under half the deviation in size, as it is for most rows. Then
// mean(h^2) - mean(h)^2 magnifies the sums' rounding by little. Any other row is summed again, as
// deviations from this first mean. Their mean then corrects the first one's rounding.
template <class Number>
auto IsCentred(Number mean, Number mean_square) {
  return (5 * mean * mean < mean_square) & (mean_square <= FLT_MAX);
}

// What the second pass subtracts. See `Forward::overflow_gives_zero`.
template <class Number>
Number CentreFor(const Forward& call, Number mean) {
  if (!call.overflow_gives_zero) return mean;
  return ((mean >= -FLT_MAX) & (mean <= FLT_MAX)) ? mean : 0;
}

template <class Number>
struct Statistics {
  Number mean, rstd;
};

// Gives the rows whose squares have overflowed the statistics that the call asks for.
template <class Number>
Statistics<Number> AfterOverflow(const Forward& call, Statistics<Number> found,
                                 Number mean_square) {
  const auto overflowed = mean_square + call.epsilon > FLT_MAX;
  if (!call.overflow_gives_zero) return {found.mean, overflowed ? __builtin_nanf("") : found.rstd};
  return {overflowed ? 0 : found.mean, overflowed ? 0 : found.rstd};
}

}  // namespace
}  // namespace deepnorm::cpu
