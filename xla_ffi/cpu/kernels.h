// The CPU kernels: each runs a range of one group's rows, on the calling thread.
#pragma once

#include <cstdint>

#include "calls.h"

namespace deepnorm::cpu {

// Rows are numbered through all groups.
struct RowRange {
  int64_t group, begin, end;
};

// Narrow rows are taken in tiles of up to this many elements, which stay in the L1 cache.
constexpr int64_t kTileElements = 1024;

// Scratch space is a few lines, each of which holds a tile or a row, and starts on a cache line.
constexpr int64_t kForwardScratchLines = 1;
constexpr int64_t kBackwardScratchLines = 7;
static constexpr int64_t LineFloats(int64_t width) {
  return (width < kTileElements ? kTileElements : width + 15) / 16 * 16;
}

struct Kernels {
  const char* instruction_set;
  void (*forward)(const Forward& call, RowRange rows, float* scratch);
  // Overwrites dbeta and dgamma, `width` floats each, with the sums over these rows alone.
  void (*backward)(const Backward& call, RowRange rows, float* scratch, float* dbeta,
                   float* dgamma);
};

extern const Kernels kBaselineKernels;
extern const Kernels kAvx2Kernels, kAvx512Kernels;  // x86-64 only.

// The best set for this processor, or the one that JAX_DEEPNORM_CPU_ISA names.
const Kernels& SelectedKernels();

}  // namespace deepnorm::cpu
