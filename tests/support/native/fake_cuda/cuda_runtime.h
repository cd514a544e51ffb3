// The kernel language: blocks, threads, barriers and shuffles.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>

#include "cuda_runtime_api.h"

#define __host__
#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static  // Blocks run one at a time.

struct dim3 {
  unsigned x = 1;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

void __syncthreads();
float __shfl_xor_sync(unsigned mask, float value, int distance);

template <class T>
T __ldg(const T* address) {
  return *address;
}
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a * (1 / b); }

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

cudaError_t RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

template <class Kernel, class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel, Args... args) {
  return RunGrid(*config, [&] { kernel(args...); });
}

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int threads,
                                                          size_t) {
  *blocks = 2048 / threads;
  return cudaSuccess;
}
