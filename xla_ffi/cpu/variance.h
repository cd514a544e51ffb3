// When one pass over a row is enough for its variance.
#pragma once

#include <cfloat>

namespace deepnorm::cpu {
namespace {

// Whether mean(h^2) - mean(h)^2 loses at most one bit to cancellation, as it does for most rows.
// Any other row is summed again, as deviations from this first mean. Their mean then corrects the
// first one's rounding.
template <class Number>
auto IsCentred(Number mean, Number mean_square) {
  return (2 * mean * mean < mean_square) & (mean_square <= FLT_MAX);
}

}  // namespace
}  // namespace deepnorm::cpu
