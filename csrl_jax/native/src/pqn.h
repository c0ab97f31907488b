// PQN's updates on one rollout, whose targets are given. `learners/pqn/learner.py` is the reference.
#pragma once

#include <cstddef>
#include <cstdint>

#include "adam.h"
#include "dense.h"

namespace csrl {

// As `Lesson` in Python. The last layer has the outputs of each of the `heads` in turn.
struct Lesson {
  Index updates;
  Index size;
  Index heads;
  const std::int32_t* batches;  // [updates, size]
  const std::int32_t* action;   // [steps]
  const float* targets;         // [steps, heads]
  const std::uint8_t* trains;   // [steps, heads]
  float learning_rate;
  float gradient_bound;
  float* losses;  // [heads]

  void Teach(const Trained& network, std::int32_t& count, const Examples& obs, Scratch& scratch) const {
    const Network& weights = network.weights;
    const Index actions = weights.back().outputs / heads;
    const Pass pass(weights, size, scratch);
    const Matrix gradient = pass.Gradient(weights.size() - 1);
    for (const std::int32_t* batch = batches; batch != batches + updates * size; batch += size) {
      pass.Feed(obs, batch);
      pass.Forward(weights, weights.size());
      std::fill_n(gradient.data, heads * actions * gradient.stride, 0.0F);
      for (Index k = 0; k < heads; ++k) {
        float loss = 0;
        for (Index b = 0; b < size; ++b) {
          const Index output = k * actions + action[batch[b]];
          const Index at = batch[b] * heads + k;
          const float miss = pass.Output().Row(output)[b] - targets[at];
          const float error = trains[at] != 0 ? miss : 0;
          gradient.Row(output)[b] = error / static_cast<float>(size);
          loss += error * error / 2;
        }
        losses[k] += loss;
      }
      const Adam adam(learning_rate, count, gradient_bound);
      pass.Backward(weights, weights.size(), adam.Mover(network));
    }
  }
};

}  // namespace csrl
