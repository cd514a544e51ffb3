// Splits one call into tasks that any number of threads can share. No thread waits for one
// that has not started.
#pragma once

#include <atomic>
#include <cstdlib>
#include <memory>
#include <variant>

#include "common/calls.h"
#include "cpu/dispatch.h"

namespace deepnorm::cpu {

// The split depends on the shape alone and partial sums are added in a fixed order, so the results
// have the same bits for any number of threads.
class Job {
 public:
  // These allocate all that the job needs, and throw std::bad_alloc if they cannot.
  Job(const Forward& call, int64_t threads);
  Job(const Backward& call, int64_t threads);

  // How many threads can usefully call Work: at least one.
  int64_t workers() const { return workers_; }

  // Runs tasks until none is left. Returns true to the one caller that completed the job; a caller
  // that arrives later touches none of the call's buffers. `worker` is unique and below workers().
  bool Work(int64_t worker) noexcept;

 private:
  struct Free {
    void operator()(float* memory) const { std::free(memory); }
  };

  void Plan(const Call& call, int64_t threads, int64_t slices_per_group);
  void Allocate(const Call& call, int64_t scratch_lines, int64_t partial_lines);
  RowRange Rows(const Call& call, int64_t slice) const;
  float* PartialSums(int64_t slice, int64_t width) const;
  void RunSlice(int64_t slice, float* scratch) const;
  void RunTask(int64_t task, float* scratch);
  void AddPartialSums(const Backward& call) const;

  const Kernels& kernels_ = SelectedKernels();
  std::variant<Forward, Backward> call_;
  // A slice is a range of one group's rows or columns, and a task a range of slices.
  int64_t slices_per_group_, slices_, tasks_, workers_, scratch_floats_ = 0;
  // Slices of columns come after one more task for each row, which finds its means.
  int64_t row_tasks_ = 0;
  ColumnSums sums_{};  // The call's own, for its first group.
  int64_t sum_count_ = 0;
  RowMeans row_means_[kRowsPerBlock];
  std::unique_ptr<float[], Free> memory_;  // Each worker's scratch, then each slice's partial sums.
  std::atomic<int64_t> started_{0}, finished_{0};
};

}  // namespace deepnorm::cpu
