// How threads share a row: packs of elements, and teams of threads.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>

namespace deepnorm::cuda {

constexpr int kWarp = 32;
constexpr int kMinBlock = 256;
constexpr int kMaxBlock = 512;

// A pack is N neighbouring elements, moved by 128-bit accesses unless N is 1.
template <int N>
struct Pack {
  float values[N];
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

// How many packs of a row one thread keeps in registers. Single elements need more for addresses.
template <int N>
constexpr int kPacksOnChip = N == 1 ? 8 : 16 / N;

__device__ inline float Widen(float v) { return v; }
__device__ inline float Widen(__nv_bfloat16 v) { return __bfloat162float(v); }
__device__ inline float Widen(__half v) { return __half2float(v); }
__device__ inline void Narrow(float v, float& to) { to = v; }
__device__ inline void Narrow(float v, __nv_bfloat16& to) { to = __float2bfloat16_rn(v); }
__device__ inline void Narrow(float v, __half& to) { to = __float2half_rn(v); }

// For arrays that the kernel does not write.
template <class T, int N>
__device__ Pack<N> Load(const void* array, int64_t offset) {
  const T* from = static_cast<const T*>(array) + offset;
  T stored[N];
  if constexpr (N == 1) {
    stored[0] = __ldg(from);
  } else {
    uint4 words[sizeof(stored) / 16];
    for (size_t i = 0; i < sizeof(stored) / 16; ++i) {
      words[i] = __ldg(reinterpret_cast<const uint4*>(from) + i);
    }
    memcpy(static_cast<void*>(stored), words, sizeof(stored));
  }
  Pack<N> pack;
  for (int i = 0; i < N; ++i) pack[i] = Widen(stored[i]);
  return pack;
}

template <class T, int N>
__device__ void Store(void* array, int64_t offset, const Pack<N>& pack) {
  T* to = static_cast<T*>(array) + offset;
  T stored[N];
  for (int i = 0; i < N; ++i) Narrow(pack[i], stored[i]);
  if constexpr (N == 1) {
    *to = stored[0];
  } else {
    uint4 words[sizeof(stored) / 16];
    memcpy(words, stored, sizeof(stored));
    for (size_t i = 0; i < sizeof(stored) / 16; ++i) reinterpret_cast<uint4*>(to)[i] = words[i];
  }
}

// h = alpha*x + gx, rounded the same way in every kernel.
template <class X, class Gx, int N, class Call>
__device__ Pack<N> LoadResidualSum(const Call& call, int64_t offset) {
  const Pack<N> x = Load<X, N>(call.x, offset);
  Pack<N> h = Load<Gx, N>(call.gx, offset);
  for (int i = 0; i < N; ++i) h[i] = fmaf(call.alpha, x[i], h[i]);
  return h;
}

// The threads that share one row: part of a warp, a warp, or several. The size is a power of two.
struct Team {
  int size;

  __device__ int lane() const { return threadIdx.x & (size - 1); }
  __device__ int index() const { return threadIdx.x / size; }
  __device__ int per_block() const { return blockDim.x / size; }

  // Where this thread's k-th pack starts. Neighbouring threads take neighbouring packs.
  template <int N>
  __device__ int column(int k) const {
    return (k * size + lane()) * N;
  }

  // Gives every member the team's totals, with the same bits. The whole block must call this.
  template <int K>
  __device__ void Sum(float (&values)[K]) const {
    for (int distance = (size < kWarp ? size : kWarp) / 2; distance > 0; distance /= 2) {
      for (int k = 0; k < K; ++k) values[k] += __shfl_xor_sync(0xffffffff, values[k], distance);
    }
    if (size <= kWarp) return;
    __shared__ float totals[kMaxBlock / kWarp][K];
    if (threadIdx.x % kWarp == 0) {
      for (int k = 0; k < K; ++k) totals[threadIdx.x / kWarp][k] = values[k];
    }
    __syncthreads();
    const int warps = size / kWarp, first = index() * warps;
    for (int k = 0; k < K; ++k) values[k] = 0;
    for (int warp = first; warp < first + warps; ++warp) {
      for (int k = 0; k < K; ++k) values[k] += totals[warp][k];
    }
    __syncthreads();
  }
};

// For rows too wide for registers: the block sums what add(column, sums) gives for each pack.
// One thread may see very many packs, so it adds them in float64.
template <int N, int K, class F>
__device__ void SumWideRow(int64_t width, float (&sums)[K], F add) {
  double totals[K] = {};
  for (int64_t column = threadIdx.x * N; column < width; column += kMaxBlock * N) {
    float terms[K] = {};
    add(column, terms);
    for (int k = 0; k < K; ++k) totals[k] += terms[k];
  }
  for (int k = 0; k < K; ++k) sums[k] = static_cast<float>(totals[k]);
  Team{kMaxBlock}.Sum(sums);
}

}  // namespace deepnorm::cuda
