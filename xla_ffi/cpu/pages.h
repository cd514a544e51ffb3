// Results arrive as untouched memory whenever the allocator has returned its last ones to the
// system, and faulting that in a page at a time costs more than a kernel does. All of this is
// advice to Linux, so failure is ignored.
#pragma once

#include <cstdint>

namespace deepnorm::cpu {

// It needs transparent huge pages set to "madvise" or "always". Populating those gains nothing.
void AdviseHugePages(void* data, int64_t bytes);

// An activation that a call writes.
class ResultPages {
 public:
  // Asks for huge pages, and sees whether the ends, which are too short for those, are untouched.
  ResultPages(void* data, int64_t rows, int64_t row_bytes);

  // Maps the untouched ends among these rows with one call, in half the time of their faults.
  void Populate(int64_t begin_row, int64_t end_row) const;

 private:
  struct Range {
    uintptr_t begin = 0, end = 0;
  };

#if defined(__linux__)
  uintptr_t data_ = 0;
  int64_t row_bytes_ = 0;
  Range untouched_[2];
#endif
};

}  // namespace deepnorm::cpu
