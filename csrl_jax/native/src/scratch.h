// Working memory that each thread keeps from one call to the next.
#pragma once

#include <cstddef>
#include <vector>

#include "products.h"

namespace csrl {

// Hands out arrays that last until the thread makes its next `Scratch`. Their contents are arbitrary.
class Scratch {
 public:
  template <typename T>
  T* Array(Index count) {
    if (used_ == blocks_.size()) blocks_.emplace_back();
    std::vector<Aligned>& block = blocks_[used_++];
    const auto vectors = (static_cast<std::size_t>(count) * sizeof(T) + sizeof(Vec) - 1) / sizeof(Vec);
    if (block.size() < vectors) block.resize(vectors);
    return reinterpret_cast<T*>(block.data());
  }

  float* Floats(Index count) { return Array<float>(count); }

  // Rows that lay a large power of two apart would compete for the same few sets of the cache.
  Matrix Rows(Index rows, Index columns) {
    const Index stride = Padded(columns) + (Padded(columns) % 64 == 0 ? 16 : 0);
    return {Floats(rows * stride), stride};
  }

 private:
  struct alignas(Vec) Aligned {
    std::byte bytes[sizeof(Vec)];
  };

  static std::vector<std::vector<Aligned>>& OfThread() {
    thread_local std::vector<std::vector<Aligned>> blocks;
    return blocks;
  }

  std::vector<std::vector<Aligned>>& blocks_ = OfThread();
  std::size_t used_ = 0;
};

}  // namespace csrl
