// Inputs that are mostly zero, such as boards and one-hot vectors, as lists of their other entries.
//
// Sums run in the order of a dense product, so skipping the zeros changes no number.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "products.h"
#include "scratch.h"

namespace csrl {

struct Entry {
  std::int32_t at;
  float value;
};

// A row's or a column's entries that are not zero.
struct Line {
  const Entry* first;
  const Entry* last;
};

namespace detail {

template <int Columns>
inline void CombineTile(Line line, const float* rows, Index stride, const float* start, float* out,
                        Index at) {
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

// A bit for each of 32 numbers that is not zero. A NaN is not.
inline std::uint64_t Flags(const float* x) {
  Bits lanes{};
#pragma GCC unroll 16
  for (Index lane = 0; lane < kLanes; ++lane) lanes[lane] = 1U << lane;
  Bits found{};
#pragma GCC unroll 8
  for (Index at = 0; at < 32; at += kLanes) found |= Load(x + at) != 0 ? lanes << at : Bits{};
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
    sparse_ = width_ >= kWord && width_ <= INT32_MAX;
    Entry* next = entries_;
    for (Index i = 0; i < count_ && sparse_; ++i) {  // Dense inputs are given up on after a row.
      lines_[i].first = next;
      lines_[i].last = next = List(Row(i), next);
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

  Entry* List(const float* x, Entry* next) const {
    const auto flags = [&](Index at) -> std::uint64_t {  // The last word may overlap the one before.
      if (at + kWord <= width_) return detail::Flags(x + at);
      return at < width_ ? detail::Flags(x + width_ - kWord) >> (at + kWord - width_) : 0;
    };
    for (Index at = 0; at < width_; at += 2 * kWord) {
      for (std::uint64_t bits = flags(at) | flags(at + kWord) << kWord; bits != 0; bits &= bits - 1) {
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

// The same entries by input: for each, the examples in which it is set.
class Columns {
 public:
  Columns(Index count, Index width, Scratch& scratch)
      : count_(count),
        width_(width),
        ends_(scratch.Array<Index>(width + 1)),
        entries_(scratch.Array<Entry>(count * width)) {}

  void Set(const Line* examples) const {
    Index* const ends = ends_ + 1;  // They hold counts, then starts, and move on to the ends.
    Entry* const entries = entries_;
    std::fill_n(ends_, width_ + 1, 0);
    for (Index i = 0; i < count_; ++i) {
      for (const Entry* entry = examples[i].first; entry != examples[i].last; ++entry) ++ends[entry->at];
    }
    std::exclusive_scan(ends, ends + width_, ends, Index{0});
    for (Index i = 0; i < count_; ++i) {
      const auto [first, last] = examples[i];
      for (const Entry* entry = first; entry != last; ++entry)
        entries[ends[entry->at]++] = {static_cast<std::int32_t>(i), entry->value};
    }
  }

  [[nodiscard]] Line Of(Index input) const { return {entries_ + ends_[input], entries_ + ends_[input + 1]}; }

 private:
  Index count_;
  Index width_;
  Index* ends_;
  Entry* entries_;
};

}  // namespace csrl
