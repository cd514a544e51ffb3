// Loads, stores and loops over one row, with its conversions and its ragged end taken care of.
#pragma once

#include "cpu/vectors.h"

namespace deepnorm::cpu {
namespace {

// How much of a vector lies inside the row.
struct Whole {};
struct Tail {
  int64_t count;
};

template <class T>
using Stored = decltype(Narrow(Floats{}, T{}));

template <class T>
inline Floats Load(const T* from, Whole = {}) {
  Stored<T> stored;
  std::memcpy(&stored, from, sizeof(stored));
  return Widen(stored, T{});
}

// Lanes past the row's end read as zero.
template <class T>
inline Floats Load(const T* from, Tail lanes) {
  Stored<T> stored;
  LoadBytes(stored, from, lanes.count * sizeof(T));
  return Widen(stored, T{});
}

template <class T>
inline void Store(T* to, Floats v, Whole = {}) {
  const Stored<T> stored = Narrow(v, T{});
  std::memcpy(to, &stored, sizeof(stored));
}

template <class T>
inline void Store(T* to, Floats v, Tail lanes) {
  StoreBytes(to, Narrow(v, T{}), lanes.count * sizeof(T));
}

// A whole, aligned vector that is stored past the cache.
struct Streamed : Whole {};

template <class T>
inline void Store(T* to, Floats v, Streamed) {
  Stream(to, Narrow(v, T{}));
}

inline Floats ZeroPastEnd(Floats v, Whole) { return v; }
inline Floats ZeroPastEnd(Floats v, Tail lanes) {
  Ints index;
  for (int lane = 0; lane < kLanes; ++lane) index[lane] = lane;
  return index < static_cast<int32_t>(lanes.count) ? v : Floats{};
}

// Calls f(column, lanes) for each vector of a row. A streamed row is whole cache lines.
template <class F>
inline void ForEachVector(int64_t width, bool streamed, F f) {
  int64_t i = 0;
  for (; streamed && i < width; i += kLanes) f(i, Streamed{});
  for (; i + 2 * kLanes <= width; i += 2 * kLanes) f(i, Whole{}), f(i + kLanes, Whole{});
  if (i + kLanes <= width) f(i, Whole{}), i += kLanes;
  if (i < width) f(i, Tail{width - i});
}

// Calls each use(column, lanes, value) with make(column). One use has four vectors in a row,
// because streaming stores are several times slower if others come between those of a cache line.
template <class Make, class... Uses>
inline void ForEachValue(int64_t width, bool streamed, Make make, Uses... uses) {
  int64_t i = 0;
  const auto by_fours = [&](auto lanes) {
    for (; i + 4 * kLanes <= width; i += 4 * kLanes) {
      const int64_t j = i + kLanes, k = j + kLanes, l = k + kLanes;
      const Floats a = make(i), b = make(j), c = make(k), d = make(l);
      ((uses(i, lanes, a), uses(j, lanes, b), uses(k, lanes, c), uses(l, lanes, d)), ...);
    }
  };
  const auto one = [&](auto lanes) {
    const Floats value = make(i);
    (uses(i, lanes, value), ...);
  };
  streamed ? by_fours(Streamed{}) : by_fours(Whole{});
  for (; i + kLanes <= width; i += kLanes) one(Whole{});
  if (i < width) one(Tail{width - i});
}

struct Sums {
  double first, second;
};

// Calls add(column, lanes, first, second) for each vector of a row, and totals the accumulators.
// No float32 accumulator takes more than about 32 terms, so the error does not grow with the width.
template <class F>
inline Sums SumAlongRow(int64_t width, F add) {
  constexpr int64_t kStep = 4 * kLanes, kBlock = 32 * kStep;
  Sums total{};
  for (int64_t i = 0; i < width;) {
    const int64_t end = width - i < kBlock ? width : i + kBlock;
    Floats a0{}, a1{}, a2{}, a3{}, b0{}, b1{}, b2{}, b3{};
    for (; i + kStep <= end; i += kStep) {
      add(i, Whole{}, a0, b0);
      add(i + kLanes, Whole{}, a1, b1);
      add(i + 2 * kLanes, Whole{}, a2, b2);
      add(i + 3 * kLanes, Whole{}, a3, b3);
    }
    for (; i + kLanes <= end; i += kLanes) add(i, Whole{}, a0, b0);
    if (i < end) add(i, Tail{end - i}, a1, b1), i = end;
    total.first += SumLanes((a0 + a1) + (a2 + a3));
    total.second += SumLanes((b0 + b1) + (b2 + b3));
  }
  return total;
}

}  // namespace
}  // namespace deepnorm::cpu
