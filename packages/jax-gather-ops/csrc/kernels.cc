// The inner loops, compiled once for each instruction set, which JGO_KERNELS names. They call no
// function template of the standard library: the linker would keep one copy for all the sets.
#include "kernels.h"

#include "groups.h"
#include "update.h"
#include "vectors.h"

namespace jgo {
namespace {

constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t Clamp(int64_t x, int64_t low, int64_t high) {
  return x < low ? low : Min(x, high);
}

inline bool Inside(int32_t id, int64_t num_rows) { return static_cast<uint32_t>(id) < num_rows; }
inline bool Filled(int32_t id, Fill fill) { return id < 0 ? fill.below : fill.above; }

// How many rows ahead to prefetch, so that about 16 kB are always on their way.
constexpr int64_t RowsAhead(int64_t bytes) { return Clamp(16384 / bytes, 4, 64); }

constexpr int64_t kQuantizedRowsAhead = 32;

// Calls f(a stored value, a value of the type that it is summed in).
template <class F>
void WithType(Type type, F f) {
  switch (type) {
    case Type::kF32: return f(float{}, float{});
    case Type::kF64: return f(double{}, double{});
    case Type::kBF16: return f(BF16{}, float{});
    case Type::kF16: return f(F16{}, float{});
  }
}

// Copies blocks of N bytes, the last overlapping the one before it. Rows have at least N bytes.
template <int N>
void GatherBlocks(const Gather job, int64_t begin, int64_t end) {
  const int64_t bytes = job.row_bytes, head = HeadBytes(bytes), ahead = RowsAhead(bytes);
  constexpr bool kNarrow = N < kVectorBytes;  // then two blocks cover a row
  if constexpr (N > 1) {
    if (bytes < N) return GatherBlocks<N / 2>(job, begin, end);
  }
  for (int64_t i = begin; i < end; ++i) {
    if (i + ahead < job.num_ids && Inside(job.ids[i + ahead], job.num_rows)) {
      const char* next = job.table + job.ids[i + ahead] * bytes;
      Prefetch(next, kNarrow ? 1 : head);
      if (bytes % 64) __builtin_prefetch(next + head - 1);
    }
    const int32_t id = job.ids[i];
    char* out = job.out + i * bytes;
    if (Inside(id, job.num_rows)) {
      const char* row = job.table + id * bytes;
      for (int64_t at = 0; kNarrow ? at == 0 : at + N < bytes; at += N) {
        Store<N>(out + at, Load<N>(row + at));
      }
      Store<N>(out + bytes - N, Load<N>(row + bytes - N));
    } else if (Filled(id, job.fill)) {
      for (int64_t at = 0; at < bytes; at += job.pattern_bytes) {
        __builtin_memcpy(out + at, job.pattern, job.pattern_bytes);
      }
    } else {
      __builtin_memset(out, 0, bytes);
    }
  }
}

void GatherRows(const Gather& job, int64_t begin, int64_t end) {
  GatherBlocks<kVectorBytes>(job, begin, end);
}

struct Range {
  int64_t first, last;
};

inline Range IdsOfBag(const Bag& job, int64_t bag) {
  if (!job.offsets) return {bag * job.length, (bag + 1) * job.length};
  // Python reports bad offsets. Here they only must not lead outside the ids.
  const int64_t line = bag / job.bags_per_line * job.length;
  const bool is_last = (bag + 1) % job.bags_per_line == 0;
  return {line + Clamp(job.offsets[bag], 0, job.length),
          line + (is_last ? job.length : Clamp(job.offsets[bag + 1], 0, job.length))};
}

// The ids to prefetch while a bag is summed: those `ahead` places on, or near the end its own.
inline const int32_t* IdsAhead(const Bag& job, Range ids, int64_t ahead) {
  return ids.last + ahead <= job.num_ids ? job.ids + ahead : job.ids;
}

// A row of the table for any id, without a branch.
inline uint64_t AnyRow(int32_t id, uint32_t num_rows) {
  return static_cast<uint32_t>(id) < num_rows ? static_cast<uint32_t>(id) : 0;
}

// Sums bags in kCount registers, in as many passes over a bag's rows as their width needs. If
// the width does not divide evenly, the last register and the last pass overlap earlier ones.
template <class T, class A, bool kWeighted, int kLanes, int kCount>
void SumBags(const Bag job, int64_t registers, int64_t begin, int64_t end) {
  if constexpr (kCount > 1) {
    if (registers < kCount) {
      return SumBags<T, A, kWeighted, kLanes, kCount - 1>(job, registers, begin, end);
    }
  }
  constexpr int64_t kBytes = kCount * kLanes * sizeof(T);
  const int64_t width = job.width, count = Min(width, kCount * kLanes);
  const uint32_t num_rows = job.num_rows;
  const bool straddles = width * sizeof(T) % 64 && 64 % (width * sizeof(T));
  const auto at = [&](int k) { return k + 1 < kCount ? k * kLanes : count - kLanes; };
  const A* weights = static_cast<const A*>(job.weights);
  // Narrow rows are limited by how many can be on their way, and wide ones by bandwidth.
  constexpr bool kNarrow = kBytes <= 256;
  constexpr auto prefetch = kNarrow ? PrefetchFar : Prefetch;
  for (int64_t bag = begin; bag < end; ++bag) {
    const Range ids = IdsOfBag(job, bag);
    const int32_t* ahead = IdsAhead(job, ids, RowsAhead(kNarrow ? kBytes : 2 * kBytes));
    for (int64_t done = 0; done < width; done += count) {
      const int64_t start = Min(done, width - count);
      const T* columns = static_cast<const T*>(job.table) + start;
      Vec<A, kLanes> sums[kCount] = {};
      A poison = 0;
      for (int64_t i = ids.first; i < ids.last; ++i) {
        const T* next = columns + AnyRow(ahead[i], num_rows) * width;
        prefetch(next, kBytes - kLanes * sizeof(T) + 1);
        if (straddles) prefetch(next + count - 1, 1);
        const uint32_t id = job.ids[i];
        if (__builtin_expect(id >= num_rows, 0)) {
          if (Filled(id, job.fill)) poison = __builtin_nanf("");
          continue;
        }
        const T* row = columns + id * width;
        const A weight = kWeighted && weights ? weights[i] : A{1};
#pragma GCC unroll 16
        for (int k = 0; k < kCount; ++k) sums[k] += weight * Load<kLanes>(row + at(k));
      }
      A* out = static_cast<A*>(job.out) + bag * width + start;
#pragma GCC unroll 16
      for (int k = 0; k < kCount; ++k) Store<kLanes>(out + at(k), sums[k] + poison);
    }
  }
}

// Picks the widest vectors that fit in a row, and the fewest passes of equal size.
template <class T, class A, bool kWeighted, int kLanes = kVectorBytes / sizeof(A),
          int kMost = kAccumulators>
void SumBagsOfWidth(const Bag& job, int64_t begin, int64_t end) {
  if constexpr (kLanes > 1) {
    if (job.width < kLanes) return SumBagsOfWidth<T, A, kWeighted, kLanes / 2, 2>(job, begin, end);
  }
  const int64_t vectors = DivideUp(job.width, kLanes), passes = DivideUp(vectors, kMost);
  SumBags<T, A, kWeighted, kLanes, kMost>(job, DivideUp(vectors, passes), begin, end);
}

void PoolBags(const Bag& job, int64_t begin, int64_t end) {
  // The commonest case gets loops of its own, without the multiplication.
  if (job.type == Type::kF32 && !job.weights) {
    return SumBagsOfWidth<float, float, false>(job, begin, end);
  }
  WithType(job.type, [&](auto stored, auto summed) {
    SumBagsOfWidth<decltype(stored), decltype(summed), true>(job, begin, end);
  });
}

// Sums one bag of a quantised table, over the `count` bytes of codes from byte `start` of each row.
template <int kBits, int kLanes, int kCount>
inline void SumCodes(const Bag& job, int64_t start, int64_t count, Range ids, float* out) {
  if constexpr (kCount > 1) {
    if (count <= (kCount - 1) * kLanes) {
      return SumCodes<kBits, kLanes, kCount - 1>(job, start, count, ids, out);
    }
  }
  using F = Vec<float, kLanes>;
  const int64_t code_bytes = job.width * kBits / 8, row_bytes = code_bytes + kScaleAndOffsetBytes;
  const int32_t* ahead = IdsAhead(job, ids, kQuantizedRowsAhead);
  const auto at = [&](int k) { return start + (k + 1 < kCount ? k * kLanes : count - kLanes); };
  const auto* table = static_cast<const uint8_t*>(job.table);
  const auto* weights = static_cast<const float*>(job.weights);
  F low[kCount] = {}, high[kCount] = {};
  float offset = 0;
  for (int64_t i = ids.first; i < ids.last; ++i) {
    // Each pass prefetches its own codes, and the last one the scale and offset that follow them.
    const uint8_t* next = table + AnyRow(ahead[i], job.num_rows) * row_bytes + start;
    Prefetch(next, kCount * kLanes);
    __builtin_prefetch(next + count + kScaleAndOffsetBytes - 1);
    const int32_t id = job.ids[i];
    if (__builtin_expect(!Inside(id, job.num_rows), 0)) {
      if (Filled(id, job.fill)) offset = __builtin_nanf("");
      continue;
    }
    const uint8_t* row = table + id * row_bytes;
    const auto scale_and_offset = Bits<Vec<float, 2>>(Load<8>(row + code_bytes));
    const float weight = weights ? weights[i] : 1, scale = weight * scale_and_offset[0];
    offset += weight * scale_and_offset[1];
#pragma GCC unroll 16
    for (int k = 0; k < kCount; ++k) {
      const auto codes = LoadBytes<kLanes>(row + at(k));
      low[k] += scale * __builtin_convertvector(kBits == 8 ? codes : codes & 15, F);
      if constexpr (kBits == 4) high[k] += scale * __builtin_convertvector(codes >> 4, F);
    }
  }
#pragma GCC unroll 16
  for (int k = 0; k < kCount; ++k) {
    Store<kLanes>(out + at(k), low[k] + offset);
    if constexpr (kBits == 4) Store<kLanes>(out + code_bytes + at(k), high[k] + offset);
  }
}

template <int kBits, int kLanes = kVectorBytes / sizeof(float), int kCount = kBits>
void SumQuantizedBags(const Bag job, int64_t begin, int64_t end) {
  const int64_t code_bytes = job.width * kBits / 8;
  if constexpr (kLanes > 1) {
    if (code_bytes < kLanes) return SumQuantizedBags<kBits, kLanes / 2, 2>(job, begin, end);
  }
  for (int64_t bag = begin; bag < end; ++bag) {
    const Range ids = IdsOfBag(job, bag);
    float* out = static_cast<float*>(job.out) + bag * job.width;
    for (int64_t at = 0; at < code_bytes; at += kCount * kLanes) {
      SumCodes<kBits, kLanes, kCount>(job, at, Min(code_bytes - at, kCount * kLanes), ids, out);
    }
  }
}

void PoolQuantizedBags(const Bag& job, int bits, int64_t begin, int64_t end) {
  bits == 8 ? SumQuantizedBags<8>(job, begin, end) : SumQuantizedBags<4>(job, begin, end);
}

template <int kWidth, class A>
void SumGroups(const Groups groups, A* merged, int64_t begin, int64_t end) {
  for (int64_t group = begin; group < end; ++group) {
    SumGroup<kWidth>(groups, group, merged + group * groups.width);
  }
}

void MergeRows(const Groups& groups, void* merged, int64_t begin, int64_t end) {
  if (groups.type == Type::kF64) return SumGroups<0>(groups, static_cast<double*>(merged), begin, end);
  WithNarrowWidth(groups.width, [&](auto width) {
    SumGroups<decltype(width)::value>(groups, static_cast<float*>(merged), begin, end);
  });
}

}  // namespace

#define JGO_QUOTE(name) #name
#define JGO_NAME(name) JGO_QUOTE(name)
const Kernels JGO_KERNELS = {
    JGO_NAME(JGO_KERNELS), GatherRows, PoolBags, PoolQuantizedBags, MergeRows, UpdateRows};

}  // namespace jgo
