// How a call is cut into tasks. It depends on the shape alone, never on the number of threads.
#pragma once

#include <cstdint>

#include "common/calls.h"

namespace deepnorm::cpu {

// Several for each thread of a large machine, so that few threads idle at the end.
constexpr int64_t kMaxTasks = 256;

constexpr int64_t kSliceColumns = 2048;

// A slice is a range of one group's rows, or kSliceColumns of its columns. A task is a range of
// slices, and is a single slice wherever a group's rows are in several.
struct Split {
  explicit Split(const Forward& call);
  explicit Split(const Backward& call);

  int64_t slices_per_group, slices, tasks;
  // Slices of columns come after one more task for each row, which finds its means.
  int64_t row_tasks = 0;

 private:
  void Plan(const Call& call, int64_t wanted_slices_per_group);
};

// Where part `index` begins when `total` items are cut into `parts` nearly equal ranges.
inline int64_t Cut(int64_t total, int64_t parts, int64_t index) {
  return total / parts * index + (index < total % parts ? index : total % parts);
}

}  // namespace deepnorm::cpu
