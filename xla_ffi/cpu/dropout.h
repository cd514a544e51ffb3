// Dropout's mask, with the bits that jax_deepnorm/_op/dropout.py defines.
#pragma once

#include <utility>

#include "common/calls.h"
#include "cpu/tiles.h"

namespace deepnorm::cpu {
namespace {

using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

template <int kBits, size_t... I>
inline Words RotateBytes(Bytes v, std::index_sequence<I...>) {
  return Words(Bytes{v[I / 4 * 4 + (I + 4 - kBits / 8) % 4]...});
}

// Only AVX-512 has an instruction for this. With AVX2, a shuffle does for whole bytes.
template <int kBits>
inline Words Rotate(Words v) {
  if constexpr (kLanes == 8 && kBits % 8 == 0) {
    return RotateBytes<kBits>(Bytes(v), std::make_index_sequence<sizeof(v)>{});
  }
  return v << kBits | v >> (32 - kBits);
}

// Threefry-2x32 with 13 rounds, from the counters (a, b) to the result, in place. One vector alone
// would wait on itself.
template <int kRound = 1, int N>
inline void Threefry(const Words (&keys)[3], Words (&a)[N], Words (&b)[N]) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24}, kStep = kRound / 4;
#pragma GCC unroll 4
  for (int n = 0; n < N; ++n) {
    if (kRound == 1) a[n] += keys[0], b[n] += keys[1];
    a[n] += b[n];
    b[n] = Rotate<kRotations[(kRound - 1) % 8]>(b[n]) ^ a[n];
    if (kRound % 4 == 0) a[n] += keys[kStep % 3], b[n] += keys[(kStep + 1) % 3] + kStep;
  }
  if constexpr (kRound < 13) Threefry<kRound + 1>(keys, a, b);
}

// Interleaves one half of a and b within each 128 bits, which is one instruction everywhere.
template <int kHalf, class Vector, size_t... I>
inline Vector Zip(Vector a, Vector b, std::index_sequence<I...>) {
  constexpr size_t kEach = 16 / sizeof(a[0]);
  return Vector{(I % 2 ? b : a)[I / kEach * kEach + kHalf * kEach / 2 + I % kEach / 2]...};
}

template <int kHalf, class Vector>
inline Vector Zip(Vector a, Vector b) {
  return Zip<kHalf>(a, b, std::make_index_sequence<sizeof(a) / sizeof(a[0])>{});
}

// A vector of counters gives a step's columns.
template <int N>
inline void FillMaskSteps(const Words (&keys)[3], Words& counters, Words row, Shorts last_dropped,
                          float* to) {
  Words a[N], b[N];
#pragma GCC unroll 4
  for (int n = 0; n < N; ++n) a[n] = counters, b[n] = row, counters += kLanes;
  Threefry(keys, a, b);
#pragma GCC unroll 4
  for (int n = 0; n < N; ++n, to += kStep) {
    const auto first = Words(Shorts(a[n]) <= last_dropped),
               second = Words(Shorts(b[n]) <= last_dropped);
    const auto low = Shorts(Zip<0>(first, second)), high = Shorts(Zip<1>(first, second));
    Store(to, Floats(Zip<0>(low, low)));
    Store(to + kLanes, Floats(Zip<1>(low, low)));
    Store(to + 2 * kLanes, Floats(Zip<0>(high, high)));
    Store(to + 3 * kLanes, Floats(Zip<1>(high, high)));
  }
}

// Writes a word for each column of a row: all ones if it is dropped, and otherwise zero. The last
// vectors may run past the row's end. Memory would be idle meanwhile, so this prefetches a row too.
template <class F>
inline void FillMask(const Call& call, int64_t row, Columns columns, float* mask, F prefetch) {
  const uint32_t* row_key = call.extras.row_keys + 3 * row;
  const Words first = Words{} + row_key[0], second = Words{} + row_key[1],
              number = Words{} + row_key[2];
  const Words keys[] = {first, second, first ^ second ^ 0x1bd11bda};
  const Shorts last_dropped = Shorts{} + static_cast<uint16_t>(call.extras.threshold - 1);
  Words counters;  // In this order, zipping leaves each counter's four elements in their columns.
  for (int lane = 0; lane < kLanes; ++lane) counters[lane] = lane % 4 * (kLanes / 4) + lane / 4;
  counters += static_cast<uint32_t>(columns.begin / 4);
  const int64_t end = columns.end;
  int64_t i = columns.begin;
  const auto fill = [&](auto steps) {
    for (int64_t j = i; j < i + steps * kStep && j < end; j += kStep) prefetch(j);
    FillMaskSteps<steps>(keys, counters, number, last_dropped, mask + i);
    i += steps * kStep;
  };
  while (end - i > 3 * kStep) fill(std::integral_constant<int, 4>{});
  if (end - i > kStep) fill(std::integral_constant<int, 2>{});
  if (end - i > 0) fill(std::integral_constant<int, 1>{});
}

template <class X>
DEEPNORM_PASS void FillMasks(const Call& __restrict call, const Tile& __restrict tile,
                             NextTile<X> next, float* masks) {
  for (int64_t r = 0; r < tile.count; ++r) {
    FillMask(call, tile.first + r, tile.columns, masks + r * tile.stride, next.Prefetcher(r));
  }
}

}  // namespace
}  // namespace deepnorm::cpu
