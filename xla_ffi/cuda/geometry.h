// How a call's rows and columns are shared among a device's threads. This is only arithmetic.
#pragma once

#include <algorithm>
#include <cstdint>

namespace deepnorm::cuda {

constexpr int kWarp = 32;
constexpr int kLanesPerLine = 8;  // At 16 bytes each, so many move one cache line.
constexpr int kMaxThreads = 512, kMaxWarps = kMaxThreads / kWarp;  // In a block.
// A thread holds up to kMaxPacks packs of a row in its registers. A pack is two quads, and a quad
// is four neighbouring elements: 16 bytes of float32, and one counter of dropout's generator.
// With half as many packs and twice the warps, the backward spills, and an H100 gains at some
// widths only what it loses at others.
constexpr int kQuad = 4, kPack = 2 * kQuad, kMaxPacks = 4;
constexpr int kMaxColumns = kMaxThreads * kMaxPacks * kPack;
// A block of so many may give each thread all 255 registers, which is room for six values for each
// of its columns: n, dy*gamma, gamma and three sums.
constexpr int kHoldingThreads = 256, kHeldColumns = kHoldingThreads * kMaxPacks * kPack;
constexpr int kTileColumns = kWarp * kMaxPacks * kPack;
// Shared memory starts with two turns of two totals for each warp.
constexpr int kTotalsBytes = 2 * kMaxWarps * 2 * sizeof(float);

constexpr int kFirstToCopyAhead = 80;  // An architecture, as CUDAARCHS names it.

// Memory runs at its peak only while bandwidth times latency bytes are on their way. On a B200, at
// 8 TB/s and an assumed 800 ns, that is 42 KiB for each of 148 multiprocessors. This has room to
// spare, because a row is not on its way while it is being computed.
constexpr int kBytesInFlight = 72 << 10;

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Device {
  int multiprocessors, shared_bytes, cache_bytes, max_blocks;
  bool copies_ahead;  // Whether its kernels can copy to shared memory in the background.
};

// Whether so many rows can wait in the L2 cache until they are read.
inline bool StayInCache(const Device& device, int64_t rows, int64_t row_bytes) {
  return rows * row_bytes <= device.cache_bytes / 4;
}

// The threads that share a row: 2, 4, 8 or 16 lanes of a warp, or whole warps.
struct Team {
  int size, packs;

  // The smallest that holds so many columns, which must be at most kMaxColumns.
  static Team For(int64_t columns) {
    // Fewer than eight lanes reach only a quad each.
    const int64_t needed = std::max(CeilDiv(columns, kMaxPacks * kPack),
                                    std::min<int64_t>(CeilDiv(columns, kQuad), kLanesPerLine));
    int64_t size = 2;
    while (size < needed) size += std::min<int64_t>(size, kWarp);
    return {static_cast<int>(size), static_cast<int>(CeilDiv(columns, size * kPack))};
  }

  // The same, but spread over more warps if that fills a block with whole teams.
  static Team Spread(int64_t columns) {
    const Team least = For(columns);
    if (least.size <= kWarp) return least;
    int size = kWarp;
    while (size < least.size) size *= 2;
    const int packs = CeilDiv(columns, size * kPack);
    return {static_cast<int>(CeilDiv(columns, kWarp * packs * kPack)) * kWarp, packs};
  }

  int columns() const { return size * packs * kPack; }
  int per_warp() const { return std::max(1, kWarp / size); }
};

struct Geometry {
  Team team;
  int teams;  // In a block.
  int threads() const { return teams * team.size; }
};

// A block is one warp or one team. So a barrier stops no other team, and a warp that has finished
// makes room at once. On an H100, blocks that loop over many rows are slower at most shapes.
inline Geometry ForwardGeometry(int64_t width) {
  const Team team = Team::For(width);
  return {team, team.per_warp()};
}

// If the rows of a multiprocessor's teams are too few bytes to keep memory busy, each team of the
// forward also asks the L2 cache for a row of the blocks that will start next. This is the distance
// to that row, or else 0. Where the bytes are enough, asking costs an H100 up to 15%.
inline int RowsAhead(const Device& device, int teams_on_each, int row_bytes) {
  const int teams = teams_on_each * device.multiprocessors;
  const bool helps = teams_on_each * row_bytes < kBytesInFlight;
  return helps && StayInCache(device, teams, row_bytes) ? teams : 0;
}

// A multiprocessor runs one block at a time, so blocks run in waves. This cuts each of so many
// pieces into slabs that fill one wave, or else into the few that leave the last wave least empty.
inline int64_t SlabsFor(const Device& device, int64_t pieces, int64_t most) {
  if (const int64_t each = device.multiprocessors / pieces; each >= 8) {
    return std::clamp<int64_t>(most, 1, each);
  }
  const auto time = [&](int64_t slabs) {
    return static_cast<double>(CeilDiv(pieces * slabs, device.multiprocessors)) / slabs;
  };
  int64_t best = 1;
  for (int64_t slabs = 2; slabs <= std::min<int64_t>(most, 16); ++slabs) {
    if (time(slabs) < 0.95 * time(best)) best = slabs;  // Each slab has sums to write.
  }
  return best;
}

// What a backward needs for each column.
struct Demand {
  int input_bytes;  // Of all the activations that it reads.
  int sums;
  int rare_sums;  // Those of them that registers never hold.
  bool aligned;
};

// A block takes a slab, which is a run of one group's rows, and adds up its teams' sums. So blocks
// are as large as they can be: fewer slabs leave less to write. There are three ways, and a call
// takes the first that fits:
// - gamma and the usual sums are held in registers, and rows are staged in shared memory if the
//   device copies ahead;
// - the sums are in shared memory, and rows are loaded straight into registers;
// - the same, for rows that are cut into tiles, of a warp's columns each.
struct BackwardGeometry : Geometry {
  int64_t tiles = 1, slabs;  // For each group.
  bool holds;
  int stages = 0;    // The rows that a team has in shared memory, or on their way there.
  int column_bytes;  // Of shared memory, for each column of each team.

  BackwardGeometry(const Device& device, int64_t groups, int64_t rows, int64_t width, Demand demand,
                   int64_t max_slabs) {
    const auto fitting = [&](Team team, int bytes) {
      return (device.shared_bytes - kTotalsBytes) / std::max(1, team.columns() * bytes);
    };
    // The held sums leave through a stage, or else through room for one of them.
    column_bytes = device.copies_ahead ? demand.input_bytes : sizeof(float);
    column_bytes += demand.rare_sums * sizeof(float);
    holds = demand.aligned && width <= kHeldColumns && fitting(Team::Spread(width), column_bytes);
    if (holds) {
      team = Team::Spread(width), stages = device.copies_ahead;
    } else {
      column_bytes = demand.sums * sizeof(float);
      const bool whole = width <= kMaxColumns && fitting(Team::For(width), column_bytes);
      team = Team::For(whole ? width : kTileColumns);
      tiles = whole ? 1 : CeilDiv(width, kTileColumns);
    }

    const int64_t useful = CeilDiv(rows, team.per_warp());
    slabs = SlabsFor(device, groups * tiles, demand.sums ? std::min(max_slabs, useful) : useful);

    const int threads = holds ? kHoldingThreads : kMaxThreads;
    const int most = std::min(threads / team.size, fitting(team, column_bytes)) / team.per_warp();
    teams = std::min<int64_t>(most, CeilDiv(rows, slabs * team.per_warp())) * team.per_warp();

    // On an H100, a second stage gains up to 9% from width 2048, and costs up to 5% at width 1024.
    // Shared memory takes its room from the L1 cache, where the bias should stay.
    const bool enough = teams * team.columns() * demand.input_bytes > kBytesInFlight;
    if (stages && !enough && fitting(team, column_bytes + demand.input_bytes) >= teams) {
      stages = 2, column_bytes += demand.input_bytes;
    }
  }

  int shared_bytes() const { return kTotalsBytes + teams * team.columns() * column_bytes; }
};

// The backward's teams hide each other's waiting for memory. Where a multiprocessor has only one or
// two, each asks the L2 cache for its next row instead.
inline bool ShouldPrefetch(const Device& device, int64_t teams, int64_t row_bytes) {
  return teams <= 2 * device.multiprocessors && StayInCache(device, teams, row_bytes);
}

}  // namespace deepnorm::cuda
