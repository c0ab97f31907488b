// What the three learners' training shares: a burst's transitions, its loop, and the rules for targets.
#pragma once

#include <cmath>
#include <cstdint>

#include "adam.h"
#include "dense.h"

namespace csrl {

// The transitions of one update. `first` is the place of the first of them in their burst.
struct Batch {
  Index first;
  Index size;
  Index inputs;
  const float* obs;
  const float* next_obs;
  const std::int32_t* action;
  const float* reward;
  const float* discount;

  [[nodiscard]] Batch Next() const {
    return {first + size,  size,          inputs,         obs + size * inputs, next_obs + size * inputs,
            action + size, reward + size, discount + size};
  }
};

// `updates` batches that lie one after another, and the network that learns from them.
struct Burst {
  Index updates;
  Batch start;
  float learning_rate;
  float target_period;
  std::int32_t& count;  // Of the network's updates so far.
  Trained network;

  // Makes the updates, and refreshes the targets if that passed a multiple of their period. `extra` is what
  // the trainer's head adds to the network.
  template <typename Trainer>
  void Train(Trainer& trainer, const Trained& extra = {}) const {
    Batch batch = start;
    for (Index i = 0; i < updates; ++i, batch = batch.Next())
      trainer.Update(batch, Adam(learning_rate, count));
    if (target_period >= 1 && target_period <= 0x1p31F &&
        count % static_cast<Index>(target_period) < updates) {
      Copy(network.weights, network.target);
      Copy(extra.weights, extra.target);
    }
  }
};

// Each example's best allowed action by values[actions, size], as `masked_argmax` has it: the first of
// equals, a NaN above all numbers, and 0 if none is allowed. Actions are given as floats, which are exact.
// `masks` is the whole burst's, [updates, size, actions].
inline void ChooseAllowed(const Batch& batch, const std::uint8_t* masks, Index actions, Matrix values,
                          float* chosen) {
  masks += batch.first * actions;
  for (Index at = 0; at < batch.size; at += kLanes) {
    const Index lanes = std::min(kLanes, batch.size - at);
    Vec best = Splat(-INFINITY);
    Vec index{};
    for (Index a = 0; a < actions; ++a) {
      Bits allowed{};
#pragma GCC unroll 16
      for (Index lane = 0; lane < kLanes; ++lane) {
        allowed[lane] = masks[(at + std::min(lane, lanes - 1)) * actions + a];
      }
      Vec value = AtLeast(Load(values.Row(a) + at), Splat(-0x1.fffffep127F));
      value = value <= INFINITY ? value : Splat(INFINITY);
      const auto better = (allowed != 0) & (value > best);
      best = better ? value : best;
      index = better ? Splat(static_cast<float>(a)) : index;
    }
    Store(chosen + at, index);
  }
}

}  // namespace csrl
