// A burst of Double DQN's updates. `learners/deep/dqn.py` is the reference.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "adam.h"
#include "burst.h"
#include "dense.h"

namespace csrl {

// `huber` is infinite for a squared loss, as are `low` and `high` for values with no bounds.
struct DqnSettings {
  const std::uint8_t* next_allowed;
  float value_scale;
  float huber;
  float low;
  float high;
  bool doubled;
};

class Dqn {
 public:
  Dqn(const DqnSettings& settings, const Trained& network, Index batch, Scratch& scratch)
      : settings_(settings),
        network_(network),
        top_(network.target.size() - 1),
        wide_(top_ > 0 && network.target.back().outputs >= kWide),
        batch_(batch),
        pass_(network.target, batch, scratch),
        actions_(scratch.Floats(batch)),
        later_(scratch.Floats(batch)),
        values_(scratch.Floats(batch)),
        columns_(scratch.Rows(network.target.back().inputs, batch)),
        top_gradient_(Like(network.target.back(), scratch)) {}

  void Update(const Batch& batch, const Adam& adam) {
    LookAhead(batch);
    for (Index b = 0; b < batch_; ++b) actions_[b] = static_cast<float>(batch.action[b]);
    pass_.Feed(batch.obs);
    Evaluate(network_.weights, values_);
    const float scale = settings_.value_scale;
    for (Index b = 0; b < batch_; ++b) {
      const float later = std::clamp(later_[b], settings_.low / scale, settings_.high / scale);
      const float error = values_[b] - (batch.reward[b] / scale + batch.discount[b] * later);
      const float slope = std::clamp(error, -settings_.huber, settings_.huber);
      loss_sum_ += slope * (error - slope / 2);
      value_sum_ += values_[b];
      values_[b] = slope / static_cast<float>(batch_);
    }
    if (wide_) {
      BackThroughColumns(values_);
      adam.MoveLayer(network_, top_, top_gradient_);
    } else {
      const Matrix gradient = pass_.Gradient(top_);
      std::fill_n(gradient.data, top_gradient_.outputs * gradient.stride, 0.0F);
      for (Index b = 0; b < batch_; ++b) gradient.Row(Action(b))[b] = values_[b];
    }
    pass_.Backward(network_.weights, wide_ ? top_ : top_ + 1, adam.Mover(network_));
  }

  // Over all transitions so far. Values are in the network's units.
  [[nodiscard]] float LossSum() const { return loss_sum_; }
  [[nodiscard]] float ValueSum() const { return value_sum_; }

 private:
  // From this many actions, picking each example's column of the last layer beats the whole product.
  static constexpr Index kWide = 24;

  [[nodiscard]] Index Action(Index example) const { return static_cast<Index>(actions_[example]); }

  // The values of `actions_`, for the observations that were fed.
  void Evaluate(const Network& network, float* values) const {
    pass_.Forward(network, wide_ ? top_ : top_ + 1);
    if (!wide_) {
      for (Index b = 0; b < batch_; ++b) values[b] = pass_.Output().Row(Action(b))[b];
      return;
    }
    const Layer& top = network.back();
    for (Index b = 0; b < batch_; ++b) {
      const float* const column = top.parts[kKernel] + Action(b);
#pragma GCC unroll 4
      for (Index i = 0; i < top.inputs; ++i) columns_.Row(i)[b] = column[i * top.outputs];
      values[b] = top.parts[kBias][Action(b)];
    }
    for (Index at = 0; at < batch_; at += kLanes) {
      Vec sum = Load(values + at);
      for (Index i = 0; i < top.inputs; ++i)
        sum += Load(columns_.Row(i) + at) * Load(pass_.Input(top_).Row(i) + at);
      Store(values + at, sum);
    }
  }

  // The target network's values of the next states' best allowed actions.
  void LookAhead(const Batch& batch) const {
    pass_.Feed(batch.next_obs);
    pass_.Forward(settings_.doubled ? network_.weights : network_.target, top_ + 1);
    ChooseAllowed(batch, settings_.next_allowed, top_gradient_.outputs, pass_.Output(), actions_);
    if (settings_.doubled) {
      Evaluate(network_.target, later_);
    } else {
      for (Index b = 0; b < batch_; ++b) later_[b] = pass_.Output().Row(Action(b))[b];
    }
  }

  // The last layer's backward pass, from the loss's `slopes` by the values of `actions_`.
  void BackThroughColumns(const float* slopes) const {
    const Layer& top = top_gradient_;
    const Matrix input = pass_.Input(top_);
    Clear(top);
    for (Index b = 0; b < batch_; ++b) {
      float* const column = top.parts[kKernel] + Action(b);
      const float slope = slopes[b];
#pragma GCC unroll 4
      for (Index i = 0; i < top.inputs; ++i) column[i * top.outputs] += slope * input.Row(i)[b];
      top.parts[kBias][Action(b)] += slope;
    }
    for (Index i = 0; i < top.inputs; ++i) {
      for (Index at = 0; at < batch_; at += kLanes) {
        const Vec gradient = Load(columns_.Row(i) + at) * Load(slopes + at);
        Store(pass_.Gradient(top_ - 1).Row(i) + at, Load(input.Row(i) + at) > 0 ? gradient : Vec{});
      }
    }
  }

  DqnSettings settings_;
  const Trained& network_;
  std::size_t top_;
  bool wide_;
  Index batch_;
  Pass pass_;
  float* actions_;
  float* later_;
  float* values_;
  Matrix columns_;
  Layer top_gradient_;
  float loss_sum_ = 0;
  float value_sum_ = 0;
};

}  // namespace csrl
