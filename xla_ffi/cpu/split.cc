#include "cpu/split.h"

#include <algorithm>

#include "cpu/dispatch.h"

namespace deepnorm::cpu {
namespace {

// A smaller task would not repay waking a thread.
constexpr int64_t kMinTaskElements = 1 << 15;

// A backward slice writes a few rows of partial sums, which its own rows must outweigh. Short
// slices are worth it only while there are too few to go round.
constexpr int64_t kShortSliceRows = 8, kMaxShortSlices = 64;

// A few rows this wide are shared by columns. That reads them twice, but their scratch and partial
// sums would not have stayed in cache either.
constexpr int64_t kMinWidthByColumns = 1 << 14;

int64_t WantedTasks(const Call& call) {
  return std::clamp<int64_t>(call.groups * call.rows * call.width / kMinTaskElements, 1, kMaxTasks);
}

}  // namespace

Split::Split(const Forward& call) {
  Plan(call, std::min(WantedTasks(call) / call.groups, call.rows));
}

Split::Split(const Backward& call) {
  if (call.width >= kMinWidthByColumns && call.groups * call.rows <= kRowsPerChunk &&
      IsBare(call) && !call.dh) {
    row_tasks = call.groups * call.rows;
    Plan(call, (call.width + kSliceColumns - 1) / kSliceColumns);
    return;
  }
  const int64_t short_slices = std::min(call.rows / kShortSliceRows, kMaxShortSlices / call.groups);
  Plan(call, std::min(WantedTasks(call) / call.groups,
                      std::max(short_slices, call.rows / kRowsPerChunk)));
}

void Split::Plan(const Call& call, int64_t wanted_slices_per_group) {
  slices_per_group = std::max<int64_t>(1, wanted_slices_per_group);
  slices = slices_per_group * call.groups;
  tasks = std::min(WantedTasks(call), slices);
}

}  // namespace deepnorm::cpu
