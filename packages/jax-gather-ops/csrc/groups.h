// Reads the gradient rows that `grouping.h` has grouped by id.
// All is in an unnamed namespace: the linker must not share code between instruction sets.
#pragma once

#include "kernels.h"
#include "vectors.h"

namespace jgo {
namespace {

constexpr int64_t kEntriesAhead = 16;

// Calls f(Lanes<width>) for the narrowest rows, whose loops then fold away, and else f(Lanes<0>).
template <class F>
void WithNarrowWidth(int64_t width, F f) {
  switch (width) {
    case 1: return f(Lanes<1>{});
    case 2: return f(Lanes<2>{});
    case 4: return f(Lanes<4>{});
    default: return f(Lanes<0>{});
  }
}

inline int64_t IdOfGroup(const Groups& groups, int64_t group) {
  return groups.entries[groups.starts[group]].id;
}

// Writes the weighted sum of a group's rows to `out`. kWidth is their width, or 0 if it is not known.
template <int kWidth, class A>
inline void SumGroup(const Groups& groups, int64_t group, A* out) {
  const int64_t width = kWidth ? kWidth : groups.width;
  const int64_t first = groups.starts[group], last = groups.starts[group + 1];
  const A* rows = static_cast<const A*>(groups.rows);
  const A* weights = static_cast<const A*>(groups.weights);
  const auto row = [&](int64_t i) {
    const uint32_t position = groups.entries[i].position;
    const uint32_t source = groups.sources ? groups.sources[position] : position;
    return rows + (source < groups.num_rows ? source : 0) * width;
  };
  for (int64_t i = first; i < last; ++i) {
    // First an entry's source and weight are fetched, and some entries later its row.
    if (i + 3 * kEntriesAhead < groups.num_entries) {
      const uint32_t position = groups.entries[i + 3 * kEntriesAhead].position;
      if (groups.sources) __builtin_prefetch(groups.sources + position);
      if (weights) __builtin_prefetch(weights + position);
      Prefetch(row(i + kEntriesAhead), HeadBytes(width * sizeof(A)));
    }
    const A* next = row(i);
    const A weight = weights ? weights[groups.entries[i].position] : A{1};
    InBlocks<kVectorBytes / sizeof(A)>(width, [=](auto lanes, int64_t at) {
      constexpr int N = decltype(lanes)::value;
      const auto term = weight * Load<N>(next + at);
      Store<N>(out + at, i == first ? term : Load<N>(out + at) + term);
    });
  }
}

}  // namespace
}  // namespace jgo
