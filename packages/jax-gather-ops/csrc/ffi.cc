// The XLA handlers: check the buffers, split the work, and run the best kernels for this processor.
#include "xla/ffi/api/ffi.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string_view>
#include <vector>

#include "grouping.h"
#include "huge_pages.h"
#include "kernels.h"
#include "parallel.h"

namespace jgo {
namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using Ids = ffi::Buffer<ffi::S32>;

const Kernels& Choose() {
#ifdef JGO_X86
  const char* variable = std::getenv("JAX_GATHER_OPS_INSTRUCTIONS");
  const std::string_view limit = variable ? variable : "";
  if (limit != "baseline" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return wide && limit != "avx2" ? avx512 : avx2;
  }
#endif
  return baseline;
}

const Kernels& Best() {
  static const Kernels& kernels = Choose();
  return kernels;
}

std::optional<Type> TypeOf(const Any& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32: return Type::kF32;
    case ffi::F64: return Type::kF64;
    case ffi::BF16: return Type::kBF16;
    case ffi::F16: return Type::kF16;
    default: return std::nullopt;
  }
}

// Whether `buffer` has `count` values of the type that a table of `type` is summed in.
bool Holds(const Any& buffer, Type type, int64_t count) {
  return buffer.element_type() == (type == Type::kF64 ? ffi::F64 : ffi::F32) &&
         static_cast<int64_t>(buffer.element_count()) == count;
}

bool IsTable(const Any& table) {
  return table.dimensions().size() > 0 && table.element_count() > 0 &&
         table.dimensions()[0] <= INT32_MAX;
}

#define JGO_REQUIRE(condition) \
  if (!(condition)) return ffi::Error::InvalidArgument("jax_gather_ops: expected " #condition)

ffi::Error RunGather(ffi::ThreadPool pool, Any table, Ids ids, Any pattern, ffi::Result<Any> out,
                     bool fill_below, bool fill_above) {
  JGO_REQUIRE(IsTable(table));
  const int64_t num_rows = table.dimensions()[0], row_bytes = table.size_bytes() / num_rows;
  JGO_REQUIRE(out->size_bytes() == ids.element_count() * row_bytes);
  JGO_REQUIRE(pattern.size_bytes() > 0 && row_bytes % pattern.size_bytes() == 0);
  const int64_t count = ids.element_count();
  const Gather job = {static_cast<const char*>(table.untyped_data()),
                      num_rows,
                      row_bytes,
                      ids.typed_data(),
                      count,
                      {fill_below, fill_above},
                      static_cast<const char*>(pattern.untyped_data()),
                      static_cast<int64_t>(pattern.size_bytes()),
                      static_cast<char*>(out->untyped_data())};
  UseHugePagesForResult(out->untyped_data(), out->size_bytes());
  const int64_t bytes = count * std::max<int64_t>(row_bytes, 64);
  UseHugePagesForTable(table.untyped_data(), table.size_bytes(), bytes, /*training=*/false);
  ParallelFor(pool, count, bytes,
              [&](int64_t begin, int64_t end) { Best().gather(job, begin, end); });
  return ffi::Error::Success();
}

// Empty `weights` or `offsets` mean that there are none. `bits` is 0 for a table of floats, and 8
// or 4 for the bytes of a quantised one.
ffi::Error RunBag(ffi::ThreadPool pool, Any table, ffi::BufferR2<ffi::S32> ids, Any weights,
                  Ids offsets, ffi::Result<Any> out, bool fill_below, bool fill_above,
                  int64_t bits) {
  const auto type = bits ? Type::kF32 : TypeOf(table);
  JGO_REQUIRE(type && IsTable(table) && ids.element_count() > 0);
  const int64_t num_rows = table.dimensions()[0];
  int64_t width = table.element_count() / num_rows;
  if (bits) {
    JGO_REQUIRE((bits == 8 || bits == 4) && table.element_type() == ffi::U8);
    JGO_REQUIRE(width > kScaleAndOffsetBytes);
    width = (width - kScaleAndOffsetBytes) * 8 / bits;
  }
  const int64_t lines = ids.dimensions()[0], count = ids.element_count();
  const bool weighted = weights.element_count(), ragged = offsets.element_count();
  const int64_t bags = ragged ? offsets.element_count() : lines;
  JGO_REQUIRE(bags % lines == 0 && Holds(*out, *type, bags * width));
  JGO_REQUIRE(!weighted || Holds(weights, *type, count));
  const Bag job = {*type,
                   table.untyped_data(),
                   num_rows,
                   width,
                   ids.typed_data(),
                   count,
                   count / lines,
                   weighted ? weights.untyped_data() : nullptr,
                   ragged ? offsets.typed_data() : nullptr,
                   bags / lines,
                   {fill_below, fill_above},
                   out->untyped_data()};
  UseHugePagesForResult(out->untyped_data(), out->size_bytes());
  const int64_t bytes = count * std::max<int64_t>(table.size_bytes() / num_rows, 64);
  UseHugePagesForTable(table.untyped_data(), table.size_bytes(), bytes, /*training=*/false);
  ParallelFor(pool, bags, bytes, [&](int64_t begin, int64_t end) {
    bits ? Best().quantized_bag(job, bits, begin, end) : Best().bag(job, begin, end);
  });
  return ffi::Error::Success();
}

// A gradient as `Rows` in _backends/rows.py holds it. Empty `sources` or `weights` mean none.
struct Gradient {
  Ids ids;
  Any rows;
  Ids sources;
  Any weights;

  ffi::Error Check(int64_t width) const {
    const auto type = TypeOf(rows);
    const int64_t count = ids.element_count(), size = rows.element_count();
    JGO_REQUIRE(type && Holds(rows, *type, size) && count > 0 && count <= INT32_MAX);
    JGO_REQUIRE(width > 0 && size > 0 && size % width == 0);
    const int64_t listed = sources.element_count() ? sources.element_count() : size / width;
    JGO_REQUIRE(listed == count && (!weights.element_count() || Holds(weights, *type, count)));
    return ffi::Error::Success();
  }

  Groups By(const Grouping& by_id, int64_t width) const {
    return {*TypeOf(rows),
            by_id.entries(),
            by_id.num_entries(),
            by_id.starts(),
            rows.untyped_data(),
            static_cast<int64_t>(rows.element_count()) / width,
            width,
            sources.element_count() ? sources.typed_data() : nullptr,
            weights.element_count() ? weights.untyped_data() : nullptr};
  }
};

ffi::Error RunMerge(ffi::ThreadPool pool, Ids ids, Any rows, Ids sources, Any weights,
                    ffi::Result<Ids> out_ids, ffi::Result<Any> out_rows, int64_t num_rows) {
  const Gradient grad = {ids, rows, sources, weights};
  const int64_t count = ids.element_count();
  JGO_REQUIRE(count > 0 && out_ids->element_count() == ids.element_count() && num_rows <= INT32_MAX);
  const int64_t width = out_rows->element_count() / count;
  if (const auto error = grad.Check(width); error.failure()) return error;
  JGO_REQUIRE(Holds(*out_rows, *TypeOf(rows), count * width));
  UseHugePagesForResult(out_rows->untyped_data(), out_rows->size_bytes());

  const Grouping by_id(pool, ids.typed_data(), count, num_rows);
  const Groups groups = grad.By(by_id, width);
  const int64_t row_bytes = out_rows->size_bytes() / count;
  int32_t* unique = out_ids->typed_data();
  char* merged = static_cast<char*>(out_rows->untyped_data());
  ParallelFor(pool, count, count * row_bytes, [&](int64_t begin, int64_t end) {
    const int64_t split = std::clamp(by_id.size(), begin, end);
    for (int64_t i = begin; i < split; ++i) unique[i] = groups.entries[groups.starts[i]].id;
    Best().merge(groups, merged, begin, split);
    std::fill(unique + split, unique + end, num_rows);
    std::memset(merged + split * row_bytes, 0, (end - split) * row_bytes);
  });
  return ffi::Error::Success();
}

// `inputs` are the table, its slots and, if there are `factors`, the rows' stamps. XLA gives each
// the same memory as its result. The rule is `steps` of five numbers each, on `num_values` values.
ffi::Error RunUpdate(ffi::ThreadPool pool, Ids ids, Any rows, Ids sources, Any weights, Any scalars,
                     ffi::BufferR0<ffi::U32> seed, Any factors, ffi::BufferR0<ffi::S32> now,
                     ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
                     ffi::Span<const int32_t> steps, ffi::Span<const int32_t> results,
                     int64_t num_values, bool rounds) {
  const bool stamped = factors.element_count();
  const int64_t num_arrays = results.size();
  JGO_REQUIRE(num_arrays > 0 && inputs.size() == results.size() + stamped);
  JGO_REQUIRE(outputs.size() == inputs.size());
  std::vector<Any> outs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto in = inputs.get<Any>(i);
    auto out = outputs.get<Any>(i);
    JGO_REQUIRE(in.has_value() && out.has_value());
    outs.push_back(*out.value());
    JGO_REQUIRE(in->untyped_data() == outs[i].untyped_data());
  }
  JGO_REQUIRE(IsTable(outs[0]));
  const int64_t num_rows = outs[0].dimensions()[0], width = outs[0].element_count() / num_rows;
  const Gradient grad = {ids, rows, sources, weights};
  if (const auto error = grad.Check(width); error.failure()) return error;
  const Type type = *TypeOf(rows);
  const int64_t num_scalars = scalars.element_count();
  JGO_REQUIRE(Holds(scalars, type, num_scalars));

  std::vector<Array> arrays;
  for (int64_t i = 0; i < num_arrays; ++i) {
    const auto stored = TypeOf(outs[i]);
    const int64_t size = outs[i].element_count(), row_bytes = outs[i].size_bytes() / num_rows;
    JGO_REQUIRE(stored && (*stored == Type::kF64) == (type == Type::kF64));
    JGO_REQUIRE(size == num_rows * width || size == num_rows);
    arrays.push_back({*stored, outs[i].untyped_data(), row_bytes, size < num_rows * width});
  }
  int64_t num_stamps = 0, num_factors = 0;
  if (stamped) {
    num_stamps = factors.dimensions().size() == 2 ? factors.dimensions()[0] : 1;
    num_factors = factors.element_count() / num_stamps;
    JGO_REQUIRE(Holds(factors, type, num_stamps * num_factors));
    JGO_REQUIRE(outs.back().element_type() == ffi::S32);
    JGO_REQUIRE(static_cast<int64_t>(outs.back().element_count()) == num_rows);
  }

  const auto is_block = [&](int32_t number) { return number >= 0 && number < num_values; };
  const auto is_value = [&](int32_t number) { return number >= -num_scalars && number < num_values; };
  JGO_REQUIRE(steps.size() % 5 == 0 && num_values > num_arrays + num_factors);
  JGO_REQUIRE(std::all_of(results.begin(), results.end(), is_block));
  std::vector<Step> checked;
  for (const int32_t* step = steps.begin(); step < steps.end(); step += 5) {
    const auto operation = static_cast<Operation>(step[0]);
    JGO_REQUIRE(operation >= Operation::kAdd && operation <= Operation::kRowSum);
    JGO_REQUIRE(is_block(step[1]) && std::all_of(step + 2, step + 5, is_value));
    JGO_REQUIRE(operation != Operation::kRowSum || is_block(step[2]));
    checked.push_back({operation, step[1], {step[2], step[3], step[4]}});
  }

  const Grouping by_id(pool, ids.typed_data(), ids.element_count(), num_rows);
  const int64_t multiples = (std::max(width, kBlockElements) + kBlockMultiple - 1) / kBlockMultiple;
  const Update job = {grad.By(by_id, width),
                      arrays.data(),
                      results.begin(),
                      scalars.untyped_data(),
                      checked.data(),
                      num_arrays,
                      num_scalars,
                      static_cast<int64_t>(checked.size()),
                      multiples * kBlockMultiple,
                      rounds,
                      *seed.typed_data(),
                      stamped ? static_cast<int32_t*>(outs.back().untyped_data()) : nullptr,
                      factors.untyped_data(),
                      num_stamps,
                      num_factors,
                      *now.typed_data()};
  const int64_t touched = by_id.size() * (width * 4 + 64);
  for (const Any& array : outs) {
    UseHugePagesForTable(array.untyped_data(), array.size_bytes(), touched, /*training=*/true);
  }
  const int64_t bytes = by_id.num_entries() * width * 4 + num_arrays * touched;
  const int64_t elements = num_scalars * kBlockMultiple + num_values * job.block;
  ParallelFor(pool, by_id.size(), bytes, [&](int64_t begin, int64_t end) {
    struct alignas(64) Line {
      char bytes[64];
    };
    std::vector<Line> scratch(elements * (type == Type::kF64 ? 8 : 4) / sizeof(Line));
    Best().update(job, scratch.data(), begin, end);
  });
  return ffi::Error::Success();
}

auto WithPool() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }
auto WithGradient() { return WithPool().Arg<Ids>().Arg<Any>().Arg<Ids>().Arg<Any>(); }

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jgo_gather, RunGather,
                              WithPool().Arg<Any>().Arg<Ids>().Arg<Any>().Ret<Any>()
                                  .Attr<bool>("fill_below").Attr<bool>("fill_above"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jgo_bag, RunBag,
                              WithPool().Arg<Any>().Arg<ffi::BufferR2<ffi::S32>>().Arg<Any>()
                                  .Arg<Ids>().Ret<Any>()
                                  .Attr<bool>("fill_below").Attr<bool>("fill_above")
                                  .Attr<int64_t>("bits"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jgo_merge, RunMerge,
                              WithGradient().Ret<Ids>().Ret<Any>().Attr<int64_t>("num_rows"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jgo_update, RunUpdate,
                              WithGradient().Arg<Any>().Arg<ffi::BufferR0<ffi::U32>>().Arg<Any>()
                                  .Arg<ffi::BufferR0<ffi::S32>>().RemainingArgs().RemainingRets()
                                  .Attr<ffi::Span<const int32_t>>("steps")
                                  .Attr<ffi::Span<const int32_t>>("results")
                                  .Attr<int64_t>("num_values").Attr<bool>("rounds"));

extern "C" int jgo_ffi_version() { return XLA_FFI_API_MAJOR * 1000 + XLA_FFI_API_MINOR; }
extern "C" const char* jgo_instructions() { return Best().instructions; }

#pragma GCC visibility pop

}  // namespace jgo
