// Runs an optimiser's rule, which comes as data: `_backends/formula.py` describes it.
//
// Some rows at a time are copied end to end into blocks, one block for each of the rule's values.
// A step then works on whole blocks, so choosing the step costs little, at any width of a row.
// All is in an unnamed namespace: the linker must not share code between instruction sets.
#pragma once

#include "groups.h"
#include "kernels.h"
#include "vectors.h"

namespace jgo {
namespace {

// Calls f(a value of the stored type) for an array of a rule that computes in A.
template <class A, class F>
inline void WithStoredType(Type type, F f) {
  if constexpr (std::is_same_v<A, float>) {
    if (type == Type::kBF16) return f(BF16{});
    if (type == Type::kF16) return f(F16{});
  }
  f(A{});
}

template <class A>
inline void FillRow(A* row, int64_t width, A value) {
  InBlocks<kVectorBytes / sizeof(A)>(width, [=](auto lanes, int64_t at) {
    constexpr int N = decltype(lanes)::value;
    Store<N>(row + at, value - Vec<A, N>{});
  });
}

template <class A>
inline A SumOfRow(const A* row, int64_t width) {
  constexpr int N = kVectorBytes / sizeof(A);
  Vec<A, N> sums = {};
  int64_t at = 0;
  for (; at + N <= width; at += N) sums += Load<N>(row + at);
  A sum = 0;
  for (int i = 0; i < N && at > 0; ++i) sum += sums[i];
  for (; at < width; ++at) sum += row[at];
  return sum;
}

// The state of one thread. kWidth is the width of a row, or 0 if it is not known.
template <class A, int kWidth>
class Updater {
 public:
  Updater(const Update& job, void* scratch) : job_(job), values_(static_cast<A*>(scratch)) {
    for (int64_t i = 0; i < job.num_scalars; ++i) {
      FillRow(Value(-1 - i), kBlockMultiple, static_cast<const A*>(job.scalars)[i]);
    }
  }

  void Run(int64_t begin, int64_t end) {
    const int64_t most = job_.block / Width();
    const auto up_to = [=](int64_t group) { return group < end ? group : end; };
    ListLines(begin, up_to(begin + most));
    for (int64_t first = begin; first < end; first += most) {
      Fetch(num_lines_);
      count_ = up_to(first + most) - first;
      // The next rows are fetched a few lines at a time, so that memory and arithmetic overlap.
      ListLines(first + most, up_to(first + 2 * most));
      const int64_t each = num_lines_ / (job_.num_steps + 2 * job_.num_arrays + 2) + 1;
      for (int64_t i = 0; i < count_; ++i) {
        ids_[i] = IdOfGroup(job_.groups, first + i);
        SumGroup<kWidth>(job_.groups, first + i, Value(0) + i * Width());
      }
      for (int64_t k = 0; k < job_.num_arrays; ++k) {
        Fetch(2 * each);
        LoadArray(job_.arrays[k], Value(1 + k));
      }
      if (job_.stamps) {
        Fetch(4 * each);
        LoadFactors(1 + job_.num_arrays);
      }
      for (int64_t i = 0; i < job_.num_steps; ++i) {
        Fetch(each);
        RunStep(job_.steps[i]);
      }
      for (int64_t k = 0; k < job_.num_arrays; ++k) {
        Fetch(each);
        StoreArray(job_.arrays[k], Value(job_.results[k]), job_.rounds && k == 0);
      }
    }
  }

 private:
  static constexpr int kLanes = kVectorBytes / sizeof(A);
  static constexpr int64_t kMostLines = 2048;
  using V = Vec<A, kLanes>;

  int64_t Width() const { return kWidth ? kWidth : job_.groups.width; }

  // The scalars come first, with kBlockMultiple copies each.
  A* Value(int64_t number) const {
    if (number < 0) return values_ + (-1 - number) * kBlockMultiple;
    return values_ + job_.num_scalars * kBlockMultiple + number * job_.block;
  }

  // Lists the cache lines that the rows of some groups take.
  void ListLines(int64_t begin, int64_t end) {
    int64_t count = 0, listed = -1;
    for (int64_t group = begin; group < end; ++group) {
      const int64_t id = IdOfGroup(job_.groups, group);
      const int64_t last_line = ((id + 1) * job_.arrays[0].row_bytes - 1) / 64;
      if (last_line == listed) continue;  // narrow rows share lines
      listed = last_line;
      const auto add = [&](const void* data, int64_t row_bytes) {
        const char* row = static_cast<const char*>(data) + id * row_bytes;
        const int64_t bytes = row_bytes + reinterpret_cast<uintptr_t>(row) % 64;
        for (int64_t at = 0; at < bytes && count < kMostLines; at += 64) lines_[count++] = row + at;
      };
      for (int64_t k = 0; k < job_.num_arrays; ++k) {
        add(job_.arrays[k].data, job_.arrays[k].row_bytes);
      }
      if (job_.stamps) add(job_.stamps, sizeof(int32_t));
    }
    num_lines_ = count, fetched_ = 0;
  }

  void Fetch(int64_t count) {
    const int64_t last = fetched_ + count < num_lines_ ? fetched_ + count : num_lines_;
    for (int64_t i = fetched_; i < last; ++i) PrefetchFar(lines_[i], 1);
    fetched_ = last;
  }

  void LoadArray(const Array array, A* block) const {
    const int64_t width = Width();
    WithStoredType<A>(array.type, [&](auto stored) {
      const auto* data = static_cast<const decltype(stored)*>(array.data);
      for (int64_t i = 0; i < count_; ++i) {
        A* to = block + i * width;
        if (array.per_row) {
          FillRow<A>(to, width, Load<1>(data + ids_[i])[0]);
          continue;
        }
        const auto* from = data + ids_[i] * width;
        InBlocks<kLanes>(width, [=](auto lanes, int64_t at) {
          constexpr int N = decltype(lanes)::value;
          Store<N>(to + at, Load<N>(from + at));
        });
      }
    });
  }

  // Gives each row the factors of its stamp, as the values from `first` on, and stamps it anew.
  void LoadFactors(int64_t first) const {
    const int64_t width = Width(), block = job_.block, num_factors = job_.num_factors;
    A* blocks = Value(first);
    for (int64_t i = 0; i < count_; ++i) {
      const uint32_t stamp = job_.stamps[ids_[i]];
      job_.stamps[ids_[i]] = job_.now;
      const A* factors = static_cast<const A*>(job_.factors);
      factors += (stamp < job_.num_stamps ? stamp : 0) * num_factors;
      for (int64_t k = 0; k < num_factors; ++k) {
        FillRow(blocks + k * block + i * width, width, factors[k]);
      }
    }
  }

  void StoreArray(const Array array, const A* block, bool rounds) const {
    const int64_t width = Width();
    WithStoredType<A>(array.type, [&](auto stored) {
      using T = decltype(stored);
      T* data = static_cast<T*>(array.data);
      for (int64_t i = 0; i < count_; ++i) {
        const A* from = block + i * width;
        const int64_t size = array.per_row ? 1 : width;
        T* to = data + ids_[i] * size;
        const uint32_t counter = Mix(job_.seed + static_cast<uint32_t>(ids_[i]));
        InBlocks<kLanes>(size, [=](auto lanes, int64_t at) {
          constexpr int N = decltype(lanes)::value;
          auto value = Load<N>(from + at);
          if constexpr (sizeof(T) == 2) {
            if (rounds) value = RoundStochastically<T, N>(value, counter + at);
          }
          Store<N>(to + at, value);
        });
      }
    });
  }

  void RunStep(const Step step) const {
    const int64_t width = Width(), size = count_ * width;
    A* out = Value(step.result);
    const A *a = Value(step.operands[0]), *b = Value(step.operands[1]), *c = Value(step.operands[2]);
    // A scalar is the same vector at every place.
    const auto mask = [&](int k) -> int64_t { return step.operands[k] < 0 ? 0 : -1; };
    const int64_t of_a = mask(0), of_b = mask(1), of_c = mask(2);
    const auto each = [=](auto f) {
      for (int64_t start = 0; start < size; start += kBlockMultiple) {
        const A *x = a + (start & of_a), *y = b + (start & of_b), *z = c + (start & of_c);
#pragma GCC unroll 4
        for (int at = 0; at < kBlockMultiple; at += kLanes) {
          Store<kLanes>(out + start + at,
                        f(Load<kLanes>(x + at), Load<kLanes>(y + at), Load<kLanes>(z + at)));
        }
      }
    };
    constexpr V kZero = {};
    switch (step.operation) {
      case Operation::kAdd: return each([](V x, V y, V) { return x + y; });
      case Operation::kSub: return each([](V x, V y, V) { return x - y; });
      case Operation::kMul: return each([](V x, V y, V) { return x * y; });
      case Operation::kDiv: return each([](V x, V y, V) { return x / y; });
      // As in XLA, a NaN on either side gives NaN.
      case Operation::kMax: return each([](V x, V y, V) { return x != x ? x : x > y ? x : y; });
      case Operation::kMin: return each([](V x, V y, V) { return x != x ? x : x < y ? x : y; });
      case Operation::kGreater: return each([=](V x, V y, V) { return x > y ? kZero + 1 : kZero; });
      case Operation::kEqual: return each([=](V x, V y, V) { return x == y ? kZero + 1 : kZero; });
      case Operation::kNeg: return each([](V x, V, V) { return -x; });
      case Operation::kAbs: return each([=](V x, V, V) { return x > 0 ? x : kZero - x; });
      case Operation::kSign:
        return each([=](V x, V, V) { return x > 0 ? kZero + 1 : x < 0 ? kZero - 1 : x; });
      case Operation::kSqrt: return each([](V x, V, V) { return Root<kLanes>(x); });
      case Operation::kRsqrt: return each([](V x, V, V) { return 1 / Root<kLanes>(x); });
      case Operation::kSelect: return each([](V which, V x, V y) { return which == 0 ? x : y; });
      case Operation::kMulAdd: return each([](V x, V y, V z) { return x * y + z; });
      case Operation::kRowSum:
        for (int64_t at = 0; at < size; at += width) {
          FillRow(out + at, width, SumOfRow(a + at, width));
        }
    }
  }

  const Update job_;
  A* const values_;
  int64_t count_ = 0;  // the rows in the blocks
  int64_t ids_[kBlockElements];
  int64_t num_lines_ = 0, fetched_ = 0;
  const char* lines_[kMostLines];
};

void UpdateRows(const Update& job, void* scratch, int64_t begin, int64_t end) {
  if (job.groups.type == Type::kF64) return Updater<double, 0>(job, scratch).Run(begin, end);
  WithNarrowWidth(job.groups.width, [&](auto width) {
    Updater<float, decltype(width)::value>(job, scratch).Run(begin, end);
  });
}

}  // namespace
}  // namespace jgo
