// The kernel language: blocks, threads, barriers and shuffles.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#include "cuda_runtime_api.h"

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__  // The kernels declare one array, and runtime.cc defines it.

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

void __syncthreads();

uint32_t __shfl_xor_sync(unsigned mask, uint32_t value, int distance);
inline float __shfl_xor_sync(unsigned mask, float value, int distance) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof(bits));
  bits = __shfl_xor_sync(mask, bits, distance);
  std::memcpy(&value, &bits, sizeof(bits));
  return value;
}

template <class T>
T __ldg(const T* address) {
  return fake_cuda_counts.cached_bytes += sizeof(T), *address;
}
template <class T>
T __ldcg(const T* address) {
  return fake_cuda_counts.streamed_bytes += sizeof(T), *address;
}
template <class T>
T min(T a, T b) {
  return a < b ? a : b;
}
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a * (1 / b); }
inline float __frsqrt_rn(float a) { return static_cast<float>(1 / std::sqrt(double{a})); }

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

cudaError_t RunGrid(const cudaLaunchConfig_t& config, const void* kernel,
                    const std::function<void()>& thread);

template <class Kernel, class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel, Args... args) {
  return RunGrid(*config, reinterpret_cast<const void*>(kernel), [&] { kernel(args...); });
}
