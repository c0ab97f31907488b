// Inputs that are mostly zero, such as boards and one-hot vectors, as lists of their other entries.
//
// Sums run in the order of a dense product, so skipping the zeros changes no number.
#pragma once

#include <algorithm>
#include <cstdint>

#include "products.h"
#include "scratch.h"

namespace csrl {

struct Entry {
  std::int32_t at;
  float value;
};

// An example's inputs that are not zero.
struct Line {
  const Entry* first;
  const Entry* last;
};

// Starts to bring a line's first entries into the cache.
inline void Fetch(Line line) {
  Each<6>(
      [&](int i) { __builtin_prefetch(line.first + std::min(Index{8} * i, Index{line.last - line.first})); });
}

namespace detail {

template <int Columns>
__attribute__((always_inline)) inline void CombineTile(Line line, const float* rows, Index stride,
                                                       const float* start, float* out, Index at) {
  Vec sums[Columns];
#pragma GCC unroll 8
  for (int c = 0; c < Columns; ++c) sums[c] = start != nullptr ? Load(start + at + c * kLanes) : Vec{};
  for (const Entry* entry = line.first; entry != line.last; ++entry) {
    const float* const row = rows + entry->at * stride + at;
#pragma GCC unroll 8
    for (int c = 0; c < Columns; ++c) sums[c] += entry->value * Load(row + c * kLanes);
  }
#pragma GCC unroll 8
  for (int c = 0; c < Columns; ++c) Store(out + at + c * kLanes, sums[c]);
}

template <int Columns>
inline void SpreadTile(Line line, const float* from, Matrix rows, Index at) {
  Vec parts[Columns];
  Each<Columns>([&](int c) { parts[c] = Load(from + at + c * kLanes); });
  const Matrix to{rows.data + at, rows.stride};
  for (const Entry* entry = line.first; entry != line.last; ++entry) {
    const Entry here = *entry;
    Each<Columns>([&](int c) { to.At(here.at, c) += here.value * parts[c]; });
  }
}

// A bit for each of 32 numbers that is not zero. A NaN is not.
inline std::uint64_t Flags(const float* x) {
  Bits lanes{};
#pragma GCC unroll 16
  for (Index lane = 0; lane < kLanes; ++lane) lanes[lane] = 1U << static_cast<unsigned>(lane);
  Bits found{};
#pragma GCC unroll 8
  for (Index at = 0; at < 32; at += kLanes)
    found |= Load(x + at) != 0 ? lanes << static_cast<unsigned>(at) : Bits{};
  using Four = std::uint32_t __attribute__((vector_size(16)));
  Four four{};
#pragma GCC unroll 4
  for (Index lane = 0; lane < kLanes; lane += 4)
    four |= Four{found[lane], found[lane + 1], found[lane + 2], found[lane + 3]};
  four |= Four{four[2], four[3], four[0], four[1]};
  return four[0] | four[1];
}

}  // namespace detail

// out[width] = start + line @ rows[:, width], where no row is padded. A null `start` is zero.
inline void Combine(Line line, const float* rows, Index stride, const float* start, float* out, Index width) {
  Index at = 0;
  for (; at + 8 * kLanes <= width; at += 8 * kLanes)
    detail::CombineTile<8>(line, rows, stride, start, out, at);
  for (; at + 4 * kLanes <= width; at += 4 * kLanes)
    detail::CombineTile<4>(line, rows, stride, start, out, at);
  if (width >= kLanes) {  // The last vector may overlap the one before.
    for (; at < width; at += kLanes)
      detail::CombineTile<1>(line, rows, stride, start, out, std::min(at, width - kLanes));
  }
  for (; at < width; ++at) {
    out[at] = start != nullptr ? start[at] : 0;
    for (const Entry* entry = line.first; entry != line.last; ++entry)
      out[at] += entry->value * rows[entry->at * stride + at];
  }
}

// rows += line.T @ from, over their whole stride.
inline void Spread(Line line, const float* from, Matrix rows) {
  Index at = 0;
  for (; at + 8 * kLanes <= rows.stride; at += 8 * kLanes) detail::SpreadTile<8>(line, from, rows, at);
  for (; at < rows.stride; at += kLanes) detail::SpreadTile<1>(line, from, rows, at);
}

// `count` examples of `width` inputs. They are also held as lines if few enough inputs are set.
class Examples {
 public:
  Examples(Index count, Index width, Scratch& scratch)
      : count_(count),
        width_(width),
        lines_(scratch.Array<Line>(count)),
        entries_(scratch.Array<Entry>(width < kWord ? 0 : Allowance(count) + width)) {}

  // Example i is row `rows[i]` of `x`, or row i if there are no `rows`.
  void Set(const float* x, const std::int32_t* rows = nullptr) {
    x_ = x;
    rows_ = rows;
    sparse_ = width_ >= kWord && width_ <= INT32_MAX && detail::Flags(Row(0)) != UINT32_MAX;
    Entry* next = entries_;
    for (Index i = 0; i < count_ && sparse_; ++i) {  // Dense inputs go no further than a row.
      lines_[i].first = next;
      lines_[i].last = next = List(Row(i), Row(std::min(i + 2, count_ - 1)), next);
      sparse_ = next - entries_ <= Allowance(i + 1);
    }
  }

  [[nodiscard]] bool Sparse() const { return sparse_; }
  [[nodiscard]] bool Scattered() const { return rows_ != nullptr; }
  [[nodiscard]] Line Entries(Index example) const { return lines_[example]; }
  [[nodiscard]] const float* Row(Index example) const {
    return x_ + (rows_ != nullptr ? rows_[example] : example) * width_;
  }

 private:
  static constexpr Index kWord = 32;

  // With more than a quarter of the inputs set, a dense product is as fast.
  [[nodiscard]] Index Allowance(Index examples) const { return (examples + 1) * width_ / 4; }

  // It also fetches a row that comes `later`.
  Entry* List(const float* x, const float* later, Entry* next) const {
    const auto flags = [&](Index at) -> std::uint64_t {  // The last word may overlap the one before.
      if (at + kWord <= width_) {
        __builtin_prefetch(later + at);
        __builtin_prefetch(later + at + kWord / 2);
        return detail::Flags(x + at);
      }
      return at < width_ ? detail::Flags(x + width_ - kWord) >> static_cast<unsigned>(at + kWord - width_)
                         : 0;
    };
    for (Index at = 0; at < width_; at += 2 * kWord) {
      for (std::uint64_t bits = flags(at) | flags(at + kWord) << unsigned{kWord}; bits != 0;
           bits &= bits - 1) {
        const Index input = at + __builtin_ctzll(bits);
        *next++ = {static_cast<std::int32_t>(input), x[input]};
      }
    }
    return next;
  }

  Index count_;
  Index width_;
  Line* lines_;
  Entry* entries_;
  const float* x_ = nullptr;
  const std::int32_t* rows_ = nullptr;
  bool sparse_ = false;
};

}  // namespace csrl
