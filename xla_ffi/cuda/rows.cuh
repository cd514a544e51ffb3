// How one thread reads and writes its share of a row.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "common/calls.h"
#include "cuda/geometry.h"

namespace deepnorm::cuda {

template <class T>
constexpr DType kDType = std::is_same_v<T, float>    ? DType::kF32
                         : std::is_same_v<T, __half> ? DType::kF16
                                                     : DType::kBF16;

// A format is what a kernel knows of a call when it is compiled. All else is chosen at run time,
// which keeps the kernels few and the build short.
template <class X, class Gx, class Y>
struct FixedDTypes {
  static constexpr bool kAligned = true;
  __device__ static DType x(const Call&) { return kDType<X>; }
  __device__ static DType gx(const Call&) { return kDType<Gx>; }
  __device__ static DType y(const Call&) { return kDType<Y>; }
};

template <bool kIsAligned>
struct AnyDTypes {
  static constexpr bool kAligned = kIsAligned;
  __device__ static DType x(const Call& call) { return call.x_type; }
  __device__ static DType gx(const Call& call) { return call.gx_type; }
  __device__ static DType y(const Call& call) { return call.y_type; }
};

struct Pack {
  float values[kPack];
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

// A pack as it lies in memory. A thread asks for all its packs before it looks at any, so that the
// loads are in flight together. Aligned 16-bit elements come two to a word.
struct Stored {
  uint32_t words[kPack];
};

template <class To, class From>
__device__ To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

// The compiler must compute the value here, once, and not before a loop or again at each use.
__device__ inline int Opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The compiler may not take this sum apart, so accesses near it differ only in a constant.
__device__ inline const char* Opaque(const char* address) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(address));
#endif
  return address;
}

__device__ inline void PrefetchToL2([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
#endif
}

// Some columns of a row, or none, for a team that has run out of rows.
struct Span {
  int64_t group, row;  // Rows are numbered through all groups.
  int64_t origin;      // A multiple of kPack.
  int columns;
};

// One thread's packs of a span. Elements past its end read as 0, and are not written.
//
// A team's lanes come in eights, and each eight has a run of columns to itself. Every access moves
// 128 neighbouring bytes of that run, at a distance that the compiler knows. So with a 16-bit x, a
// pack's quads lie side by side, and with a float32 x they lie eight quads apart. A 16-bit array
// beside that is moved by pairs of lanes: one takes both their first quads, and one both their
// second.
template <class Format>
class Share {
 public:
  __device__ Share(const Call& call, Span span, Team team, unsigned lane)
      : span(span),
        packs(team.packs),
        x_type(Format::x(call)),
        gx_type(Format::gx(call)),
        y_type(Format::y(call)),
        odd_(lane % 2),
        first_(lane / kLanesPerLine * packs * kLanesPerLine * kPack +
               lane % kLanesPerLine * (apart() ? kQuad : kPack)),
        reach_(min(span.columns - first_, packs * kLanesPerLine * kPack)),
        activation_(span.row * call.width + span.origin + first_),
        parameter_(span.group * call.width + span.origin + first_) {}

  // Of element i of the k-th pack, within the span.
  __device__ int Column(int k, int i) const { return first_ + Distance(k, i); }

  __device__ bool Has(int k, int i) const {
    return Distance(k, !Format::kAligned ? i : apart() ? i / kQuad * kQuad : 0) < reach_;
  }

  // Calls f(k) for the thread's packs. The tests are nested, so that the packs share addresses and
  // lanes meet again only once.
  template <int k = 0, class F>
  __device__ void ForEachPack(const F& f) const {
    if constexpr (k < kMaxPacks) {
      if (Takes(k)) f(k), ForEachPack<k + 1>(f);
    }
  }

  // Sets each pack to f(k), or to 0 if the thread lacks it. Were it left unset, its registers would
  // be taken for the whole loop.
  template <class F>
  __device__ void Fill(Pack (&packs)[kMaxPacks], F f) const {
#pragma unroll
    for (int k = 0; k < kMaxPacks; ++k) packs[k] = Takes(k) ? f(k) : Pack{};
  }

  __device__ Stored Fetch(const void* array, DType type, int k) const {
    if (type == DType::kF32)
      return Read<true>(static_cast<const uint32_t*>(array) + activation_, k);
    return Read<true>(static_cast<const uint16_t*>(array) + activation_, k);
  }

  __device__ Pack Widen(Stored stored, DType type) const {
    if (type == DType::kF32) return BitCast<Pack>(stored);
    Exchange(stored);
    return WidenPairs(stored, type);
  }

  __device__ void FetchAll(const void* array, DType type, Stored (&stored)[kMaxPacks]) const {
#pragma unroll
    for (int k = 0; k < kMaxPacks; ++k) stored[k] = Fetch(array, type, k);
  }

  // Calls f(word, offset) for each access of 16 bytes to the k-th pack of an aligned activation.
  // The word is of Stored, and the offset in bytes from the array's start.
  template <class F>
  __device__ void ForEachAccess(DType type, int k, F f) const {
    const auto of = [&](auto element) {
      ForEachAccess<decltype(element)>(k, [&](int word, int distance) {
        f(word, (activation_ + distance) * int64_t{sizeof(element)});
      });
    };
    type == DType::kF32 ? of(uint32_t{}) : of(uint16_t{});
  }

  __device__ Pack LoadParameter(const void* array, int k) const {
    return BitCast<Pack>(Read<false>(static_cast<const uint32_t*>(array) + parameter_, k));
  }

  __device__ void Store(void* array, DType type, int k, const Pack& pack) const {
    if (type == DType::kF32) {
      return Write(static_cast<uint32_t*>(array) + activation_, k, BitCast<Stored>(pack));
    }
    Stored stored = NarrowPairs(pack, type);
    Exchange(stored);
    Write(static_cast<uint16_t*>(array) + activation_, k, stored);
  }

  // As the stream's dtype holds it.
  __device__ Pack Rounded(const Pack& pack) const {
    return x_type == DType::kF32 ? pack : WidenPairs(NarrowPairs(pack, x_type), x_type);
  }

  // Asks the L2 cache for all of this share, or for the same so many elements further on.
  __device__ void Prefetch(const void* array, DType type, int64_t ahead = 0) const {
    const int size = type == DType::kF32 ? 4 : 2;
    const char* bytes = Opaque(static_cast<const char*>(array) + (activation_ + ahead) * size);
    for (int k = 0; k < kMaxPacks; ++k) {
      for (int i = 0; i < (apart() ? kPack : kQuad); i += kQuad) {
        if (Has(k, i)) PrefetchToL2(bytes + Distance(k, i) * size);
      }
    }
  }

  const Span span;
  const int packs;
  const DType x_type, gx_type, y_type;

 private:
  __device__ bool apart() const { return !Format::kAligned || x_type == DType::kF32; }
  __device__ bool exchanges() const {
    return Format::kAligned && (x_type != gx_type || x_type != y_type);
  }

  // Where lanes exchange quads, a whole warp takes the same packs.
  __device__ bool Takes(int k) const { return exchanges() ? k < packs : Has(k, 0); }

  __device__ int Distance(int k, int i) const {
    return k * kLanesPerLine * kPack +
           (apart() ? i / kQuad * kLanesPerLine * kQuad + i % kQuad : i);
  }

  // Calls f(word, distance) for each access of 16 bytes that the k-th pack needs.
  template <class Word, class F>
  __device__ void ForEachAccess(int k, F f) const {
    if constexpr (sizeof(Word) == 4) {
      for (int i = 0; i < kPack; i += kQuad) {
        if (Has(k, i)) f(i, Distance(k, i));
      }
    } else {
      const bool second = exchanges() && odd_;
      if (Has(k, second * kQuad)) f(0, Distance(k, second * kQuad) - second * kQuad);
    }
  }

  // Activations are read once, so they leave the L1 cache to the parameters. Marking them to be
  // evicted first would do that too, but costs an H100 about 3%.
  template <bool kOnce, class Word>
  __device__ Stored Read(const Word* from, int k) const {
    Stored stored{};
    if constexpr (Format::kAligned) {
      ForEachAccess<Word>(k, [&](int word, int distance) {
        const auto* at = reinterpret_cast<const uint4*>(from + distance);
        const uint4 v = kOnce ? __ldcg(at) : __ldg(at);
        uint32_t* to = stored.words + word;
        to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
      });
    } else {
      for (int i = 0; i < kPack; ++i) {
        if (Has(k, i)) stored.words[i] = __ldg(from + Distance(k, i));
      }
    }
    return stored;
  }

  template <class Word>
  __device__ void Write(Word* to, int k, const Stored& stored) const {
    if constexpr (Format::kAligned) {
      ForEachAccess<Word>(k, [&](int word, int distance) {
        const uint32_t* from = stored.words + word;
        *reinterpret_cast<uint4*>(to + distance) = {from[0], from[1], from[2], from[3]};
      });
    } else {
      for (int i = 0; i < kPack; ++i) {
        if (Has(k, i)) to[Distance(k, i)] = static_cast<Word>(stored.words[i]);
      }
    }
  }

  // Swaps the quad that belongs to the pair's other lane.
  __device__ void Exchange(Stored& stored) const {
    if (!exchanges()) return;
    for (int i = 0; i < 2; ++i) {
      uint32_t &first = stored.words[i], &second = stored.words[2 + i];
      const uint32_t received = __shfl_xor_sync(0xffffffff, odd_ ? first : second, 1);
      first = odd_ ? received : first, second = odd_ ? second : received;
    }
  }

  __device__ static Pack WidenPairs(const Stored& stored, DType type) {
    Pack pack;
    for (int i = 0; i < kPack; i += 2) {
      const uint32_t pair =
          Format::kAligned ? stored.words[i / 2] : stored.words[i] | stored.words[i + 1] << 16;
      const float2 wide = type == DType::kF16 ? __half22float2(BitCast<__half2>(pair))
                                              : float2{BitCast<float>(pair << 16),
                                                       BitCast<float>(pair & 0xffff0000)};
      pack[i] = wide.x, pack[i + 1] = wide.y;
    }
    return pack;
  }

  __device__ static Stored NarrowPairs(const Pack& pack, DType type) {
    Stored stored{};
    for (int i = 0; i < kPack; i += 2) {
      const uint32_t pair = type == DType::kF16
                                ? BitCast<uint32_t>(__floats2half2_rn(pack[i], pack[i + 1]))
                                : BitCast<uint32_t>(__floats2bfloat162_rn(pack[i], pack[i + 1]));
      if (Format::kAligned) stored.words[i / 2] = pair;
      if (!Format::kAligned) stored.words[i] = pair & 0xffff, stored.words[i + 1] = pair >> 16;
    }
    return stored;
  }

  bool odd_;
  int first_, reach_;               // The thread's first column, and how far its last may be.
  int64_t activation_, parameter_;  // Where that first column is in each kind of array.
};

}  // namespace deepnorm::cuda
