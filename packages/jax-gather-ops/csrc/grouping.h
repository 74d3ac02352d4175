// Groups positions by id with a stable radix sort, so that sums do not depend on the threads.
//
// A long list is first dealt into buckets by the ids' highest bits. Each bucket then fits in the
// cache, and the threads sort different ones.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "huge_pages.h"
#include "kernels.h"
#include "parallel.h"

namespace jgo {

class Grouping {
 public:
  // Ids outside the table are left out.
  Grouping(xla::ffi::ThreadPool& pool, const int32_t* ids, int64_t count, int64_t num_rows)
      : entries_(Uninitialised<Entry>(count)), starts_(Uninitialised<uint32_t>(count + 1)) {
    const int low_bits = std::max(0, Bits(num_rows - 1) - Bits(count / kEntriesInBucket));
    const std::vector<uint32_t> edges = Deal(pool, ids, count, num_rows, low_bits);
    num_entries_ = edges.back();
    ParallelFor(pool, edges.size() - 1, num_entries_ * kCost, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        Sort(&entries_[edges[i]], edges[i + 1] - edges[i], low_bits);
      }
    });
    int64_t groups = 0, last_id = -1;
    for (int64_t i = 0; i < num_entries_; ++i) {
      starts_[groups] = i;
      groups += entries_[i].id != std::exchange(last_id, entries_[i].id);
    }
    starts_[groups] = num_entries_;
    size_ = groups;
  }

  const Entry* entries() const { return entries_.get(); }
  const uint32_t* starts() const { return starts_.get(); }
  int64_t num_entries() const { return num_entries_; }
  int64_t size() const { return size_; }

 private:
  static constexpr int64_t kEntriesInBucket = 16384;
  static constexpr int64_t kCost = 16;  // of an entry in a pass, as bytes moved

  // The bits that it takes to write x.
  static int Bits(int64_t x) { return x > 0 ? 64 - __builtin_clzll(x) : 0; }

  template <class T>
  static std::unique_ptr<T[]> Uninitialised(int64_t count) {
    std::unique_ptr<T[]> array(new T[count]);
    UseHugePagesForResult(array.get(), count * sizeof(T));
    return array;
  }

  // Fills the entries in the order of `id >> low_bits`, and returns the edges of those buckets.
  std::vector<uint32_t> Deal(xla::ffi::ThreadPool& pool, const int32_t* ids, int64_t count,
                             int64_t num_rows, int low_bits) {
    const int64_t buckets = (std::max<int64_t>(num_rows - 1, 0) >> low_bits) + 1;
    const int64_t parts = std::clamp<int64_t>(count / kEntriesInBucket, 1, 16);
    // For each part of the list and each bucket, first a count and then the next free place.
    std::vector<std::vector<uint32_t>> places(parts, std::vector<uint32_t>(buckets));
    const auto for_each_id = [&](auto f) {
      ParallelFor(pool, parts, count * kCost, [&](int64_t begin, int64_t end) {
        for (int64_t part = begin; part < end; ++part) {
          std::vector<uint32_t> own = places[part];  // a copy shares no cache line
          for (uint32_t i = count * part / parts, last = count * (part + 1) / parts; i < last; ++i) {
            const uint32_t id = ids[i];
            if (id < num_rows) f(Entry{id, i}, own[id >> low_bits]++);
          }
          places[part] = own;
        }
      });
    };
    for_each_id([](Entry, uint32_t) {});
    std::vector<uint32_t> edges(buckets + 1);
    uint32_t total = 0;
    for (int64_t bucket = 0; bucket < buckets; ++bucket) {
      for (auto& of_part : places) total += std::exchange(of_part[bucket], total);
      edges[bucket + 1] = total;
    }
    for_each_id([entries = entries_.get()](Entry entry, uint32_t place) { entries[place] = entry; });
    return edges;
  }

  // Sorts by the lowest `bits` of the ids.
  static void Sort(Entry* entries, int64_t count, int bits) {
    const auto by_id = [](Entry a, Entry b) { return a.id < b.id; };
    if (std::is_sorted(entries, entries + count, by_id)) return;
    const int most = count < 1024 ? 8 : 12;
    const int passes = (bits + most - 1) / most, digit = (bits + passes - 1) / passes;
    const uint32_t mask = (1u << digit) - 1;
    const auto spare = Uninitialised<Entry>(count);
    Entry *from = entries, *to = spare.get();
    std::vector<uint32_t> places(mask + 1);
    for (int shift = 0; shift < bits; shift += digit, std::swap(from, to)) {
      std::fill(places.begin(), places.end(), 0);
      for (int64_t i = 0; i < count; ++i) ++places[from[i].id >> shift & mask];
      uint32_t total = 0;
      for (uint32_t& place : places) total += std::exchange(place, total);
      for (int64_t i = 0; i < count; ++i) to[places[from[i].id >> shift & mask]++] = from[i];
    }
    if (from != entries) std::copy(from, from + count, entries);
  }

  std::unique_ptr<Entry[]> entries_;
  std::unique_ptr<uint32_t[]> starts_;
  int64_t num_entries_ = 0, size_ = 0;
};

}  // namespace jgo
