// One network with a head for each restriction. `learners/auto/learner.py` is the reference.
//
// A head has a row of weights for each action, and then one for the state's value. Few of the rows matter
// to any one example, so they are met one at a time rather than in a matrix product.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "adam.h"
#include "burst.h"
#include "dense.h"

namespace csrl {

inline void AddScaled(float* __restrict to, const float* __restrict from, float scale, Index size) {
  for (Index i = 0; i < size; ++i) to[i] += scale * from[i];
}

// Heads are kept as a layer with an output for each. Its kernel lies as [heads, actions + 1, width].
struct Heads {
  Layer layer;
  Index actions;
  Index width;

  Heads(const Layer& kept, Index features)
      : layer(kept), actions(kept.inputs / features - 1), width(features) {}

  [[nodiscard]] float& Offset(Index head) const { return layer.parts[kBias][head]; }
  [[nodiscard]] float* Row(Index head, Index row) const {
    return layer.parts[kKernel] + head * layer.inputs + row * width;
  }
  [[nodiscard]] float Value(Index head, Index action, const float* features) const {
    return Dot(Row(head, action), features, width) + Dot(Row(head, actions), features, width) + Offset(head);
  }
};

// As in `SharedBatch`, with leading axes [updates, size].
struct HeadMasks {
  const std::uint8_t* trains;         // [..., heads]
  const std::uint32_t* next_allowed;  // [..., heads, words], a bit for each action
};

class HeadTrainer {
 public:
  // For each head: its examples, their losses, targets and squared targets.
  static constexpr Index kSums = 4;

  HeadTrainer(const Trained& torso, const Trained& heads, HeadMasks masks, Index batch, float* sums,
              Scratch& scratch)
      : torso_(torso),
        heads_(heads),
        masks_(masks),
        online_(heads.weights[0], torso.weights.back().outputs),
        target_(heads.target[0], online_.width),
        count_(online_.layer.outputs),
        batch_(batch),
        sums_(sums),
        pass_(torso.target, batch, scratch),
        next_(scratch.Rows(batch, online_.width)),
        lagging_(scratch.Rows(batch, online_.width)),
        features_(scratch.Rows(batch, online_.width)),
        by_features_(scratch.Rows(batch, online_.width)),
        gradient_(Like(online_.layer, scratch), online_.width) {
    std::fill_n(sums, kSums * count_, 0.0F);
  }

  void Update(const Batch& batch, const Adam& adam) const {
    const Network& torso = torso_.weights;
    pass_.Feed(batch.next_obs);
    Features(torso, next_);
    Features(torso_.target, lagging_);
    pass_.Feed(batch.obs);
    Features(torso, features_);

    Clear(gradient_.layer);
    std::fill_n(by_features_.data, batch_ * by_features_.stride, 0.0F);
    for (Index b = 0; b < batch_; ++b) {
      for (Index k = 0; k < count_; ++k) {
        if (masks_.trains[(batch.first + b) * count_ + k] != 0) Learn(batch, b, k);
      }
      for (Index i = 0; i < online_.width; ++i) {
        by_features_.Row(b)[i] = features_.Row(b)[i] > 0 ? by_features_.Row(b)[i] : 0;
      }
    }
    adam.MoveLayer(heads_, 0, gradient_.layer);
    const Matrix top = pass_.Gradient(torso.size() - 1);
    std::fill_n(top.data, online_.width * top.stride, 0.0F);
    Transpose(by_features_.data, by_features_.stride, top, batch_, online_.width);
    pass_.Backward(torso, torso.size(), adam.Mover(torso_));
  }

 private:
  void Features(const Network& torso, Matrix by_example) const {
    pass_.Forward(torso, torso.size());
    Transpose(pass_.Output().data, pass_.Output().stride, by_example, online_.width, batch_);
  }

  // As `masked_argmax` has it: the first of equals, a NaN above all numbers, and 0 if none is allowed.
  [[nodiscard]] Index Best(const std::uint32_t* allowed, Index k, const float* features) const {
    Index best = 0;
    float highest = -INFINITY;
    for (Index word = 0; 32 * word < online_.actions; ++word) {
      for (std::uint32_t bits = allowed[word]; bits != 0; bits &= bits - 1) {
        const Index action = 32 * word + __builtin_ctz(bits);
        if (action >= online_.actions) break;
        const float dot = Dot(online_.Row(k, action), features, online_.width);
        const float value = std::isnan(dot) ? INFINITY : std::max(dot, -0x1.fffffep127F);
        best = value > highest ? action : best;
        highest = std::max(highest, value);
      }
    }
    return best;
  }

  // Head k's share of the gradient, from the batch's example b.
  void Learn(const Batch& batch, Index b, Index k) const {
    const Index words = (online_.actions + 31) / 32;
    const Index best = Best(masks_.next_allowed + ((batch.first + b) * count_ + k) * words, k, next_.Row(b));
    const float later = target_.Value(k, best, lagging_.Row(b));
    const float target = batch.reward[b] + batch.discount[b] * later;
    const float error = online_.Value(k, batch.action[b], features_.Row(b)) - target;
    const float slope = error / static_cast<float>(batch_);
    for (const Index row : {Index{batch.action[b]}, online_.actions}) {
      AddScaled(gradient_.Row(k, row), features_.Row(b), slope, online_.width);
      AddScaled(by_features_.Row(b), online_.Row(k, row), slope, online_.width);
    }
    gradient_.Offset(k) += slope;
    float* const sums = sums_ + kSums * k;
    sums[0] += 1;
    sums[1] += error * error / 2;
    sums[2] += target;
    sums[3] += target * target;
  }

  const Trained& torso_;
  const Trained& heads_;
  HeadMasks masks_;
  Heads online_;
  Heads target_;
  Index count_;
  Index batch_;
  float* sums_;
  Pass pass_;
  Matrix next_;
  Matrix lagging_;
  Matrix features_;
  Matrix by_features_;
  Heads gradient_;
};

}  // namespace csrl
