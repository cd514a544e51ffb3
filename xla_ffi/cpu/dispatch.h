// The CPU kernels, and the choice of instruction set. Each runs a range of one group's rows or
// columns, on the calling thread.
#pragma once

#include <cstdint>

#include "common/calls.h"

namespace deepnorm::cpu {

// Rows are numbered through all groups.
struct RowRange {
  int64_t group, begin, end;
};

// A range of columns in all of one group's rows.
struct ColumnRange {
  int64_t group, begin, end;
};

// All that the backward needs to know of a row as a whole: mean(t) and mean(t*n).
struct RowMeans {
  float t, tn;
};

// dbeta and dgamma add up at most this many rows in float32.
constexpr int64_t kRowsPerBlock = 32;

// Narrow rows are taken in tiles of up to this many elements, which stay in the L1 cache.
constexpr int64_t kTileElements = 1024;

// Scratch space is a few lines, each of which holds a tile or a row, and starts on a cache line.
constexpr int64_t kForwardScratchLines = 1;
constexpr int64_t kBackwardScratchLines = 7;
static constexpr int64_t LineFloats(int64_t width) {
  return (width < kTileElements ? kTileElements : width + 15) / 16 * 16;
}

using ForwardKernel = void(const Forward& call, RowRange rows, float* scratch);
// Overwrites dbeta and dgamma, `width` floats each, with the sums over these rows alone.
using BackwardKernel = void(const Backward& call, RowRange rows, float* scratch, float* dbeta,
                            float* dgamma);
// The backward in two steps, for up to kRowsPerBlock very wide rows. Neither needs scratch.
using RowMeansKernel = RowMeans(const Backward& call, int64_t row);
using ColumnsKernel = void(const Backward& call, ColumnRange columns, const RowMeans* of_each_row);

struct Kernels {
  const char* instruction_set;
  ForwardKernel* forward;
  BackwardKernel* backward;
  RowMeansKernel* row_means;
  ColumnsKernel* backward_columns;
};

// clang-format off
namespace baseline { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }    // x86-64 only.
namespace avx512 { extern const Kernels kKernels; }  // x86-64 only.
// clang-format on

// The best set for this processor, or the one that JAX_DEEPNORM_CPU_ISA names.
const Kernels& SelectedKernels();

}  // namespace deepnorm::cpu
