// Matrix products on GCC's and Clang's vector types, which become AVX-512, AVX2, SSE or NEON.
#pragma once

#include <algorithm>
#include <cstdint>

namespace csrl {

using Index = std::int64_t;

#if defined(CSRL_LANES)  // For trying another processor's width on this one.
constexpr Index kLanes = CSRL_LANES;
#elif defined(__AVX512F__)
constexpr Index kLanes = 16;
#elif defined(__AVX__)
constexpr Index kLanes = 8;
#else
constexpr Index kLanes = 4;
#endif

// A tile of sums is two vectors wide, and as tall as the registers allow: there are 32 or 16.
#if defined(__AVX512F__) || defined(__aarch64__) || defined(CSRL_LANES)
constexpr int kTileRows = 8;
#else
constexpr int kTileRows = 6;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));

inline Vec Splat(float value) { return value - Vec{}; }

// Vectors at any float's address. Unlike `memcpy`, a store through these cannot seem to change a size or
// pointer. NOLINTBEGIN(modernize-use-using): only a typedef may lower the alignment.
typedef float LooseVec __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef float LooseFour __attribute__((vector_size(16), aligned(4)));
// NOLINTEND(modernize-use-using)

inline Vec Load(const float* from) { return *reinterpret_cast<const LooseVec*>(from); }
inline void Store(float* to, Vec value) { *reinterpret_cast<LooseVec*>(to) = value; }

// These keep a NaN in `x`, so that divergence is still seen.
inline Vec AtLeast(Vec x, Vec low) { return x < low ? low : x; }
inline Vec AtMost(Vec x, Vec high) { return x > high ? high : x; }

constexpr Index Padded(Index count) { return (count + kLanes - 1) / kLanes * kLanes; }

// Rows of whole vectors.
struct Matrix {
  float* data = nullptr;
  Index stride = 0;

  [[nodiscard]] float* Row(Index row) const { return data + row * stride; }
  [[nodiscard]] LooseVec& At(Index row, Index vector) const {
    return *reinterpret_cast<LooseVec*>(Row(row) + vector * kLanes);
  }
};

// A loop that is always unrolled, so that arrays which it indexes stay in registers.
template <int Count, typename Visit>
__attribute__((always_inline)) inline void Each(const Visit& visit) {
#pragma GCC unroll 8
  for (int i = 0; i < Count; ++i) visit(i);
}

inline float Dot(const float* a, const float* b, Index size) {
  Vec sums{};
  Index at = 0;
  for (; at + kLanes <= size; at += kLanes) sums += Load(a + at) * Load(b + at);
  using Four = float __attribute__((vector_size(16)));
  Four four{};
#pragma GCC unroll 4
  for (Index lane = 0; lane < kLanes; lane += 4) {
    four += Four{sums[lane], sums[lane + 1], sums[lane + 2], sums[lane + 3]};
  }
  float sum = (four[0] + four[2]) + (four[1] + four[3]);
  for (; at < size; ++at) sum += a[at] * b[at];
  return sum;
}

// The left operand of a product. Its entries are read one at a time, so it may have any shape or order.
struct Scalars {
  const float* data;
  Index row_stride;
  Index depth_stride;
};

// What a product does besides multiplying.
struct Extras {
  const float* bias = nullptr;  // One for each row.
  bool relu = false;
  const float* gate = nullptr;  // Laid out as the result, which is zero wherever this is not positive.
};

namespace detail {

struct Block {
  Scalars left;
  Matrix right;
  Matrix out;
  Index depth;
  bool first;
  Extras extras;
  Index ahead = 0;  // If not 0, the left operand is fetched this many rows ahead of where it is read.
  Index rows = 0;   // Of the left operand.
};

template <int Rows, int Columns, bool Ahead = false>
inline void Tile(const Block& block, Index row, Index column) {
  Vec sums[Rows][Columns];
  float* const out = block.out.Row(row) + column;
  const Index out_stride = block.out.stride;
  const Extras extras = block.extras;
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
    for (int c = 0; c < Columns; ++c) {
      if (block.first) {
        sums[r][c] = extras.bias != nullptr ? Splat(extras.bias[row + r]) : Vec{};
      } else {
        sums[r][c] = Load(out + r * out_stride + c * kLanes);
      }
    }
  }
  const Index row_stride = block.left.row_stride;
  const float* const left = block.left.data + row * row_stride;
  const float* const right = block.right.data + column;
  // Even a pointer that is never read must lie within its array, so none goes past the last row.
  const Index ahead = std::min(block.ahead, block.rows - 1 - row) * row_stride;
#pragma GCC unroll 2
  for (Index d = 0; d < block.depth; ++d) {
    if (Ahead) __builtin_prefetch(left + d * block.left.depth_stride + ahead);
    Vec vectors[Columns];
#pragma GCC unroll 8
    for (int c = 0; c < Columns; ++c) vectors[c] = Load(right + d * block.right.stride + c * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const float scalar = left[d * block.left.depth_stride + r * row_stride];
#pragma GCC unroll 8
      for (int c = 0; c < Columns; ++c) sums[r][c] += scalar * vectors[c];
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
    for (int c = 0; c < Columns; ++c) {
      const Index at = r * out_stride + c * kLanes;
      Vec sum = sums[r][c];
      if (extras.relu) sum = AtLeast(sum, Vec{});
      if (extras.gate != nullptr) sum = Load(extras.gate + row * out_stride + column + at) > 0 ? sum : Vec{};
      Store(out + at, sum);
    }
  }
}

template <int Rows>
__attribute__((noinline)) void Strip(const Block& block, Index row, Index columns) {
  Index column = 0;
  if (Rows == kTileRows && block.ahead != 0 && columns >= 2 * kLanes) {
    Tile<kTileRows, 2, true>(block, row, column);
    column += 2 * kLanes;
  }
  if constexpr (Rows <= 2) {  // A short tile is wider, to have enough sums under way at once.
    for (; column + 4 * kLanes <= columns; column += 4 * kLanes) Tile<Rows, 4>(block, row, column);
  }
  for (; column + 2 * kLanes <= columns; column += 2 * kLanes) Tile<Rows, 2>(block, row, column);
  if (column < columns) Tile<Rows, 1>(block, row, column);
}

}  // namespace detail

// out[rows, columns] = left[rows, depth] @ right[depth, columns], where `columns` is whole vectors.
inline void Multiply(Scalars left, Matrix right, Matrix out, Index rows, Index columns, Index depth,
                     Extras extras = {}) {
  // A left operand that is read down its columns is taken in slabs that stay in the cache.
  constexpr Index kSlab = 64;
  constexpr Index kAhead = 24;
  const Index slab = left.depth_stride == 1 || depth < 2 * kSlab ? depth : kSlab;
  for (Index start = 0; start < depth; start += slab) {
    const bool last = start + slab >= depth;
    const detail::Block block{{left.data + start * left.depth_stride, left.row_stride, left.depth_stride},
                              {right.Row(start), right.stride},
                              out,
                              std::min(slab, depth - start),
                              start == 0,
                              last ? extras : Extras{extras.bias},
                              slab < depth ? kAhead : 0,
                              rows};
    Index row = 0;
    for (; row + kTileRows <= rows; row += kTileRows) detail::Strip<kTileRows>(block, row, columns);
    for (; row + 4 <= rows; row += 4) detail::Strip<4>(block, row, columns);
    for (; row + 2 <= rows; row += 2) detail::Strip<2>(block, row, columns);
    if (row < rows) detail::Strip<1>(block, row, columns);
  }
}

// out[outputs] = x[inputs] @ kernel[inputs, outputs] + bias, where no row is padded.
inline void MultiplyRow(const float* x, const float* kernel, const float* bias, float* out, Index inputs,
                        Index outputs) {
  // The kernel is only read. Its type says otherwise because a `Matrix` also serves for results.
  const detail::Block block{{x, 0, 1}, {const_cast<float*>(kernel), outputs}, {out, outputs}, inputs, true,
                            {}};
  Index column = 0;
  for (; column + 4 * kLanes <= outputs; column += 4 * kLanes) detail::Tile<1, 4>(block, 0, column);
  for (; column + 2 * kLanes <= outputs; column += 2 * kLanes) detail::Tile<1, 2>(block, 0, column);
  if (outputs >= kLanes) {  // The last vector may overlap the one before.
    for (; column < outputs; column += kLanes)
      detail::Tile<1, 1>(block, 0, std::min(column, outputs - kLanes));
  }
  for (; column < outputs; ++column) {
    float sum = 0;
    for (Index i = 0; i < inputs; ++i) sum += x[i] * kernel[i * outputs + column];
    out[column] = sum;
  }
  for (Index i = 0; i < outputs; ++i) out[i] += bias[i];
}

// to[columns, rows] = from[rows, columns].T. Neither needs padding.
inline void Transpose(const float* from, Index from_stride, Matrix to, Index rows, Index columns) {
  using Four = float __attribute__((vector_size(16)));
  const auto low = [](Four a, Four b) { return Four{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Four a, Four b) { return Four{a[2], b[2], a[3], b[3]}; };
  const Index whole_rows = rows / 4 * 4;
  const Index whole_columns = columns / 4 * 4;
  for (Index r = 0; r < whole_rows; r += 4) {
    for (Index c = 0; c < whole_columns; c += 4) {
      const auto line = [&](Index i) {
        return Four(*reinterpret_cast<const LooseFour*>(from + (r + i) * from_stride + c));
      };
      const Four even[2] = {low(line(0), line(2)), high(line(0), line(2))};
      const Four odd[2] = {low(line(1), line(3)), high(line(1), line(3))};
      for (Index half = 0; half < 2; ++half) {
        *reinterpret_cast<LooseFour*>(to.Row(c + 2 * half) + r) = low(even[half], odd[half]);
        *reinterpret_cast<LooseFour*>(to.Row(c + 2 * half + 1) + r) = high(even[half], odd[half]);
      }
    }
  }
  for (Index r = whole_columns == columns ? whole_rows : 0; r < rows; ++r) {
    for (Index c = r < whole_rows ? whole_columns : 0; c < columns; ++c)
      to.Row(c)[r] = from[r * from_stride + c];
  }
}

}  // namespace csrl
