// Adam's step, in place. `learners/deep/optimizer.py` is the reference.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "dense.h"

namespace csrl {

// A network, Adam's two moments of each weight, and the target network.
struct Trained {
  Network weights;
  Network mean;
  Network square;
  Network target;
};

// One step. Making it counts the update. Each entry of a gradient is clipped to the size `bound`.
class Adam {
 public:
  Adam(float learning_rate, std::int32_t& updates, float bound = INFINITY) : bound_(bound) {
    ++updates;
    const float root = std::sqrt(1 - std::pow(kSquareDecay, static_cast<float>(updates)));
    size_ = learning_rate * root / (1 - std::pow(kMeanDecay, static_cast<float>(updates)));
    floor_ = kEpsilon * root;
    if (updates >= 0x60000000) updates = 0x40000000;  // The count steps back rather than overflow.
  }

  // What `Pass::Backward` takes, to move each stretch of the weights as its gradient is made.
  [[nodiscard]] auto Mover(const Trained& trained, float scale = 1) const {
    return
        [this, &trained, scale](std::size_t layer, Part part, Index at, const float* gradient, Index size) {
          const auto move = bound_ < INFINITY ? &Adam::Move<true> : &Adam::Move<false>;
          (this->*move)(trained.weights[layer].parts[part] + at, trained.mean[layer].parts[part] + at,
                        trained.square[layer].parts[part] + at, gradient, size, scale);
        };
  }

  // Moves one layer's kernel and bias against `scale` times `gradient`.
  void MoveLayer(const Trained& trained, std::size_t layer, const Layer& gradient, float scale = 1) const {
    for (const Part part : {kKernel, kBias})
      Mover(trained, scale)(layer, part, 0, gradient.parts[part], gradient.Size(part));
  }

 private:
  template <bool Clips>
  __attribute__((noinline)) void Move(float* __restrict weights, float* __restrict mean,
                                      float* __restrict square, const float* __restrict gradient, Index count,
                                      float scale) const {
    const float size = size_;
    const float floor = floor_;
    [[maybe_unused]] const float bound = bound_;
    for (Index i = 0; i < count; ++i) {
      float g = scale * gradient[i];
      if constexpr (Clips) g = std::min(std::max(g, -bound), bound);  // These keep a NaN.
      mean[i] = kMeanDecay * mean[i] + 0.1F * g;
      square[i] = kSquareDecay * square[i] + 0.001F * g * g;
      weights[i] -= size * mean[i] / (std::sqrt(square[i]) + floor);
    }
  }

  static constexpr float kMeanDecay = 0.9F;
  static constexpr float kSquareDecay = 0.999F;
  static constexpr float kEpsilon = 1e-8F;

  float bound_;
  float size_;
  float floor_;
};

}  // namespace csrl
