// Queues the CUDA kernels on a stream. Nothing here allocates or synchronises.
#pragma once

#include <cuda_runtime_api.h>

#include "common/calls.h"

namespace deepnorm::cuda {

// Room for partial sums of dbeta and dgamma: [groups, slabs, 2, width]. A slab is the share of a
// group's rows that one block adds up. With room for none, one block takes each group.
struct Workspace {
  float* data;
  int64_t slabs;
};

// These throw std::runtime_error if a launch fails.
void Launch(const Forward& call, cudaStream_t stream);
void Launch(const Backward& call, Workspace workspace, cudaStream_t stream);

}  // namespace deepnorm::cuda
