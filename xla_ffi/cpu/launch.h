// Runs one call's tasks on any number of threads. No thread waits for a task that has not started.
#pragma once

#include <atomic>
#include <memory>
#include <new>
#include <variant>

#include "common/calls.h"
#include "cpu/dispatch.h"
#include "cpu/pages.h"
#include "cpu/split.h"

namespace deepnorm::cpu {

// The split depends on the shape alone and partial sums are added in a fixed order, so the results
// have the same bits for any number of threads.
class Job {
 public:
  // Room for the scratch of a small call, which is quicker to run than to allocate for.
  struct Spare {
    alignas(64) float floats[10 * kTileElements];
  };

  // These allocate all that does not fit in `spare`, and throw std::bad_alloc if they cannot.
  Job(const Forward& call, int64_t threads, Spare* spare = nullptr);
  Job(const Backward& call, int64_t threads, Spare* spare = nullptr);

  // Whether to wake this worker, after those before it. Each takes time to wake, and meanwhile the
  // others use up the tasks.
  bool HasWorkFor(int64_t worker) const {
    return worker < workers_ && worker < split_.tasks - tasks_finished_;
  }

  // Runs tasks until none is left to start. A caller that arrives after that touches none of the
  // call's buffers. `worker` is unique, and is 0 or has passed HasWorkFor.
  void Work(int64_t worker) noexcept;

  // After Work, waits for the tasks that other threads are still running.
  void Wait() const noexcept;

 private:
  static constexpr std::align_val_t kAlignment{64};

  struct Free {
    void operator()(float* memory) const { operator delete(memory, kAlignment); }
  };

  void Allocate(const Call& call, int64_t scratch_lines, int64_t partial_lines, Spare* spare);
  RowRange Rows(const Call& call, int64_t slice) const;
  void Populate(int64_t begin_slice, int64_t end_slice) const;
  float* PartialSums(int64_t slice, int64_t width) const;
  void FindRowMeans();
  void RunSlice(int64_t slice, float* scratch);
  void MergePartialSums(const Backward& call, int64_t slice);

  const Kernels& kernels_ = SelectedKernels();
  const std::variant<Forward, Backward> call_;
  const Split split_;
  const int64_t workers_;
  const ResultPages results_[2];
  int64_t scratch_floats_ = 0;
  ColumnSums sums_{};  // The call's own, for its first group.
  int64_t sum_count_ = 0;
  RowMeans row_means_[kRowsPerChunk];
  std::unique_ptr<float[], Free> allocated_;
  float* memory_ = nullptr;  // Each worker's scratch, then each slice's partial sums.
  std::atomic<int64_t> rows_started_{0}, rows_finished_{0}, tasks_finished_{0};
  std::atomic<bool> claimed_[kMaxTasks]{};
  std::atomic<bool> half_ready_[kMaxTasks]{};  // Of a pair of partial sums, by its second slice.
};

}  // namespace deepnorm::cpu
