// The inner loops. kernels.cc is compiled once for each instruction set, and ffi.cc picks one.
#pragma once

#include <cstdint>

namespace jgo {

// How a table is stored. Everything else is float, or double beside a double table.
enum class Type { kF32, kF64, kBF16, kF16 };

// Whether an id below or above the table reads as the fill value. If not, it reads as zeros.
struct Fill {
  bool below, above;
};

struct Gather {
  const char* table;
  int64_t num_rows, row_bytes;
  const int32_t* ids;
  int64_t num_ids;
  Fill fill;
  const char* pattern;  // one element of the fill value
  int64_t pattern_bytes;
  char* out;
};

// Ids are lines of `length`. Each line is one bag, or `bags_per_line` bags that start at `offsets`.
struct Bag {
  Type type;
  const void* table;
  int64_t num_rows, width;
  const int32_t* ids;
  int64_t num_ids, length;
  const void* weights;     // or null
  const int32_t* offsets;  // or null
  int64_t bags_per_line;
  Fill fill;
  void* out;
};

// A row of a quantised table is its codes, then a float scale and a float offset. With 4 bits,
// byte i holds column i in its low half, and column i + width / 2 in its high half.
constexpr int64_t kScaleAndOffsetBytes = 8;

struct Entry {
  uint32_t id, position;
};

// Gradient rows by id: group g is entries[starts[g]] up to entries[starts[g + 1]].
// Every id is inside the table.
struct Groups {
  Type type;
  const Entry* entries;
  int64_t num_entries;
  const uint32_t* starts;
  const void* rows;
  int64_t num_rows, width;
  const int32_t* sources;  // the row of each position, or null if each has its own
  const void* weights;     // for each position, or null
};

// In the order of OPERATIONS in _backends/formula.py.
enum class Operation : int32_t {
  kAdd, kSub, kMul, kDiv, kMax, kMin, kGreater, kEqual, kNeg, kAbs, kSign, kSqrt, kRsqrt, kSelect,
  kMulAdd, kRowSum
};

struct Step {
  Operation operation;
  int32_t result, operands[3];  // the numbers of values; unused operands are 0
};

// A table or one of its slots. With `per_row`, it has one number for each row.
struct Array {
  Type type;
  void* data;
  int64_t row_bytes;
  bool per_row;
};

// A block holds this many elements, or one row if that is longer, rounded up to the multiple.
constexpr int64_t kBlockElements = 512, kBlockMultiple = 64;

struct Update {
  Groups groups;
  const Array* arrays;
  const int32_t* results;  // the value to store in each array
  const void* scalars;
  const Step* steps;
  int64_t num_arrays, num_scalars, num_steps, block;
  bool rounds;  // whether a 16-bit table is rounded stochastically, with `seed`
  uint32_t seed;
  int32_t* stamps;      // for each row of the table, or null. An updated row gets `now`.
  const void* factors;  // a row for each stamp
  int64_t num_stamps, num_factors;
  int32_t now;
};

// Each works on the ids, bags or groups from `begin` up to `end`.
struct Kernels {
  const char* instructions;
  void (*gather)(const Gather&, int64_t begin, int64_t end);
  void (*bag)(const Bag&, int64_t begin, int64_t end);
  void (*quantized_bag)(const Bag&, int bits, int64_t begin, int64_t end);
  void (*merge)(const Groups&, void* out, int64_t begin, int64_t end);
  void (*update)(const Update&, void* scratch, int64_t begin, int64_t end);
};

extern const Kernels baseline, avx2, avx512;

}  // namespace jgo
