// Rainbow's values and a burst of its updates. `learners/deep/rainbow.py` is the reference.
//
// `means` is a whole network. `spreads` has a layer for each of its layers but the first, which is plain.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "adam.h"
#include "burst.h"
#include "dense.h"

namespace csrl {

// exp(x) for x <= 0, to float32's rounding: 2**n times a Taylor series of the remainder.
inline Vec Exp(Vec x) {
  x = AtLeast(x, Splat(-87));
  const Vec shifted = x * 1.44269504F + 0x1.8p23F;  // Its lowest bits are n.
  const Vec n = shifted - 0x1.8p23F;
  const Vec rest = x - n * 0.693359375F + n * 2.12194440e-4F;  // log(2) in two parts, the first exact.
  Vec series = Splat(1.0F / 720);
  for (const float coefficient : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = series * rest + coefficient;
  Bits bits;
  std::memcpy(&bits, &shifted, sizeof bits);
  bits = (bits + 127) << 23;
  Vec power;
  std::memcpy(&power, &bits, sizeof power);
  return series * power;
}

// Evenly spaced values that a return may take.
struct Atoms {
  Index count;
  float low;
  float high;

  [[nodiscard]] float Gap() const { return (high - low) / static_cast<float>(count - 1); }
  [[nodiscard]] float operator[](Index i) const { return low + Gap() * static_cast<float>(i); }
};

inline Index NoiseSize(const Network& spreads) {
  Index size = 0;
  for (const Layer& layer : spreads) size += layer.inputs + layer.outputs;
  return size;
}

// Each action's expected value, from one example's outputs `y`, which this overwrites.
inline void ExpectedValues(float* y, Index actions, const Atoms& atoms, float* values, Scratch& scratch) {
  for (Index a = 1; a <= actions; ++a) {
    for (Index j = 0; j < atoms.count; ++j) y[j] -= y[a * atoms.count + j] / static_cast<float>(actions);
  }
  float* const odds = scratch.Floats(atoms.count);
  for (Index a = 0; a < actions; ++a) {
    for (Index j = 0; j < atoms.count; ++j) odds[j] = y[j] + y[(a + 1) * atoms.count + j];
    const float highest = *std::max_element(odds, odds + atoms.count);
    for (Index j = 0; j < atoms.count; j += kLanes) Store(odds + j, Exp(Load(odds + j) - highest));
    float total = 0;
    float weighted = 0;
    for (Index j = 0; j < atoms.count; ++j) {
      total += odds[j];
      weighted += odds[j] * atoms[j];
    }
    values[a] = weighted / total;
  }
}

// `noises` has a draw for each update. The other arrays but `target_noise` have an entry for each transition.
struct RainbowSettings {
  Index actions;
  const std::uint8_t* next_allowed;
  const float* weights;
  const float* target_noise;
  const float* noises;
  float gradient_clip;
  Atoms atoms;
  float* losses;
  float* targets;
};

class Rainbow {
 public:
  Rainbow(const RainbowSettings& settings, const Trained& means, const Trained& spreads, Index batch,
          Scratch& scratch)
      : settings_(settings),
        atoms_(settings.atoms),
        means_(means),
        spreads_(spreads),
        batch_(batch),
        actions_(settings.actions),
        layers_(means.target.size()),
        pass_(means.target, batch_, scratch),
        online_(means.weights),
        target_(means.target),
        common_(scratch.Rows(atoms_.count, batch_)),
        logits_(scratch.Rows(atoms_.count, batch_)),
        chances_(scratch.Rows(atoms_.count, batch_)),
        goal_(scratch.Rows(atoms_.count, batch_)),
        values_(scratch.Rows(actions_, batch_)),
        chosen_(scratch.Floats(batch_)) {
    for (std::size_t i = 0; i < layers_; ++i) {
      by_means_.push_back(Like(online_[i], scratch));
      if (i == 0) continue;
      by_spreads_.push_back(Like(online_[i], scratch));
      online_[i] = Like(online_[i], scratch);
      target_[i] = Like(target_[i], scratch);
    }
    Perturb(means.target, spreads.target, settings.target_noise, target_);
  }

  void Update(const Batch& batch, const Adam& adam) const {
    const float* const noise = settings_.noises + batch.first / batch_ * NoiseSize(by_spreads_);
    LookAhead(batch, settings_.targets + batch.first);
    Perturb(means_.weights, spreads_.weights, noise, online_);
    Compare(batch, settings_.weights + batch.first, settings_.losses + batch.first);
    pass_.Backward(online_, layers_,
                   [&](std::size_t layer, Part part, Index at, const float* gradient, Index size) {
                     std::copy_n(gradient, size, by_means_[layer].parts[part] + at);
                   });
    Descend(noise, adam);
  }

 private:
  // Calls `visit(layer, part, offset, size, factor, outputs)` for each row of each noisy layer and its
  // bias. The noise of the row's entry j is `factor * outputs[j]`.
  template <typename Visit>
  void EachNoisyRow(const float* noise, const Visit& visit) const {
    for (std::size_t i = 1; i < layers_; ++i) {
      const Index inputs = online_[i].inputs;
      const Index outputs = online_[i].outputs;
      for (Index row = 0; row < inputs; ++row)
        visit(i, kKernel, row * outputs, outputs, noise[row], noise + inputs);
      visit(i, kBias, 0, outputs, 1.0F, noise + inputs);
      noise += inputs + outputs;
    }
  }

  void Perturb(const Network& means, const Network& spreads, const float* noise, const Network& out) const {
    EachNoisyRow(noise,
                 [&](std::size_t i, Part part, Index at, Index size, float factor, const float* outputs) {
                   const float* const mean = means[i].parts[part] + at;
                   const float* const spread = spreads[i - 1].parts[part] + at;
                   float* const to = out[i].parts[part] + at;
                   Index j = 0;
                   for (; j + kLanes <= size; j += kLanes)
                     Store(to + j, Load(mean + j) + Load(spread + j) * (factor * Load(outputs + j)));
                   for (; j < size; ++j) to[j] = mean[j] + spread[j] * (factor * outputs[j]);
                 });
  }

  [[nodiscard]] Vec Advantage(Index action, Index atom, Index at) const {
    return Load(pass_.Output().Row((action + 1) * atoms_.count + atom) + at);
  }

  // Runs a network, and keeps the part of the logits that all actions share: the value less the mean
  // advantage.
  void Forward(const Network& network) const {
    pass_.Forward(network, layers_);
    for (Index j = 0; j < atoms_.count; ++j) {
      for (Index at = 0; at < batch_; at += kLanes) {
        Vec sum{};
        for (Index a = 0; a < actions_; ++a) sum += Advantage(a, j, at);
        Store(common_.Row(j) + at,
              Load(pass_.Output().Row(j) + at) - sum * (1 / static_cast<float>(actions_)));
      }
    }
  }

  // For the examples from `at`, sets `logits_` to `logit(atom)` less the highest, and `chances_` to their
  // exponentials. Gives the sum of those.
  template <typename Logit>
  [[nodiscard]] Vec Exponentiate(Index at, const Logit& logit) const {
    Vec highest = Splat(-INFINITY);
    for (Index j = 0; j < atoms_.count; ++j) {
      const Vec value = Load(common_.Row(j) + at) + logit(j);
      Store(logits_.Row(j) + at, value);
      highest = AtLeast(highest, value);
    }
    Vec total{};
    for (Index j = 0; j < atoms_.count; ++j) {
      const Vec value = Load(logits_.Row(j) + at) - highest;
      const Vec odds = Exp(value);
      Store(logits_.Row(j) + at, value);
      Store(chances_.Row(j) + at, odds);
      total += odds;
    }
    return total;
  }

  [[nodiscard]] Vec ExponentiateChosen(Index at) const {
    const Vec chosen = Load(chosen_ + at);
    return Exponentiate(at, [&](Index atom) {
      Vec advantage{};
      for (Index a = 0; a < actions_; ++a)
        advantage = chosen == static_cast<float>(a) ? Advantage(a, atom, at) : advantage;
      return advantage;
    });
  }

  [[nodiscard]] Vec Mean(Matrix chances, Index at) const {
    Vec sum{};
    const float gap = atoms_.Gap();
    for (Index j = 0; j < atoms_.count; ++j)
      sum += Load(chances.Row(j) + at) * (atoms_.low + gap * static_cast<float>(j));
    return sum;
  }

  // The examples from `at` in an array that has no padding.
  [[nodiscard]] Vec Lanes(const float* array, Index at) const {
    if (at + kLanes <= batch_) return Load(array + at);
    Vec lanes{};
    for (Index b = at; b < batch_; ++b) lanes[b - at] = array[b];
    return lanes;
  }

  // Sets `goal_` to the target's distribution, projected on the atoms, and gives its mean.
  void LookAhead(const Batch& batch, float* means) const {
    pass_.Feed(batch.next_obs);
    Forward(means_.weights);
    for (Index a = 0; a < actions_; ++a) {
      for (Index at = 0; at < batch_; at += kLanes) {
        const Vec total = Exponentiate(at, [&](Index atom) { return Advantage(a, atom, at); });
        Store(values_.Row(a) + at, Mean(chances_, at) / total);
      }
    }
    ChooseAllowed(batch, settings_.next_allowed, actions_, values_, chosen_);
    Forward(target_);
    std::fill_n(goal_.data, atoms_.count * goal_.stride, 0.0F);
    for (Index at = 0; at < batch_; at += kLanes) {
      const Vec share = 1 / ExponentiateChosen(at);
      const Vec reward = Lanes(batch.reward, at);
      const Vec discount = Lanes(batch.discount, at);
      for (Index j = 0; j < atoms_.count; ++j) {
        const Vec location =
            AtMost(AtLeast(reward + discount * atoms_[j], Splat(atoms_.low)), Splat(atoms_.high));
        const Vec chance = Load(chances_.Row(j) + at) * share;
        const Vec position = (location - atoms_.low) / atoms_.Gap();
        Vec atom{};
        for (Index i = 0; i < atoms_.count; ++i, atom += 1) {
          const Vec nearness = AtLeast(1 - AtLeast(position - atom, atom - position), Vec{});
          Store(goal_.Row(i) + at, Load(goal_.Row(i) + at) + chance * nearness);
        }
      }
      const Vec mean = Mean(goal_, at);
      for (Index b = at; b < std::min(at + kLanes, batch_); ++b) means[b] = mean[b - at];
    }
  }

  // The cross-entropy from `goal_` to the taken actions' distributions, and its gradient by the heads.
  void Compare(const Batch& batch, const float* weights, float* losses) const {
    pass_.Feed(batch.obs);
    Forward(online_);
    for (Index b = 0; b < batch_; ++b) chosen_[b] = static_cast<float>(batch.action[b]);
    const Matrix gradient = pass_.Gradient(layers_ - 1);
    for (Index at = 0; at < batch_; at += kLanes) {
      const Vec total = ExponentiateChosen(at);
      const Vec weight = Lanes(weights, at) / static_cast<float>(batch_);
      const Vec share = 1 / total;
      Vec agreement{};
      for (Index j = 0; j < atoms_.count; ++j) {
        const Vec goal = Load(goal_.Row(j) + at);
        const Vec slope = weight * (Load(chances_.Row(j) + at) * share - goal);
        const Vec mean = slope * (1 / static_cast<float>(actions_));
        agreement += goal * Load(logits_.Row(j) + at);
        Store(gradient.Row(j) + at, slope);
        for (Index a = 0; a < actions_; ++a) {
          const Vec own = Load(chosen_ + at) == static_cast<float>(a) ? slope : Vec{};
          Store(gradient.Row((a + 1) * atoms_.count + j) + at, own - mean);
        }
      }
      for (Index b = at; b < std::min(at + kLanes, batch_); ++b)
        losses[b] = std::log(total[b - at]) - agreement[b - at];
    }
  }

  static float SquaredNorm(const Network& network) {
    Vec sums[2] = {};
    float sum = 0;
    for (const Layer& layer : network) {
      for (const Part part : {kKernel, kBias}) {
        const float* const x = layer.parts[part];
        const Index size = layer.Size(part);
        Index j = 0;
        for (; j + 2 * kLanes <= size; j += 2 * kLanes) {
          for (Index i = 0; i < 2; ++i) sums[i] += Load(x + j + i * kLanes) * Load(x + j + i * kLanes);
        }
        for (; j < size; ++j) sum += x[j] * x[j];
      }
    }
    for (Index lane = 0; lane < kLanes; ++lane) sum += sums[0][lane] + sums[1][lane];
    return sum;
  }

  // From the gradient by the means, makes that by the spreads, clips the two together, and steps.
  void Descend(const float* noise, const Adam& adam) const {
    EachNoisyRow(noise,
                 [&](std::size_t i, Part part, Index at, Index size, float factor, const float* outputs) {
                   const float* const from = by_means_[i].parts[part] + at;
                   float* const to = by_spreads_[i - 1].parts[part] + at;
                   Index j = 0;
                   for (; j + kLanes <= size; j += kLanes)
                     Store(to + j, Load(from + j) * (factor * Load(outputs + j)));
                   for (; j < size; ++j) to[j] = from[j] * (factor * outputs[j]);
                 });
    const float norm = std::sqrt(SquaredNorm(by_means_) + SquaredNorm(by_spreads_));
    const float scale = norm < settings_.gradient_clip ? 1 : settings_.gradient_clip / norm;
    for (std::size_t i = 0; i < layers_; ++i) adam.MoveLayer(means_, i, by_means_[i], scale);
    for (std::size_t i = 0; i + 1 < layers_; ++i) adam.MoveLayer(spreads_, i, by_spreads_[i], scale);
  }

  RainbowSettings settings_;
  Atoms atoms_;
  const Trained& means_;
  const Trained& spreads_;
  Index batch_;
  Index actions_;
  std::size_t layers_;
  Pass pass_;
  Network online_;  // These two have the noise added.
  Network target_;
  Network by_means_;
  Network by_spreads_;
  Matrix common_;
  Matrix logits_;
  Matrix chances_;
  Matrix goal_;
  Matrix values_;
  float* chosen_;
};

}  // namespace csrl
