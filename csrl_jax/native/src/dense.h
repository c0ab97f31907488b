// Dense layers, forwards and backwards. `learners/network.py` is the reference.
//
// Activations have a row for each unit and a column for each example. Weights are then read one at a
// time, as Flax lays them out, so no width needs padding and no kernel is ever transposed.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "products.h"
#include "scratch.h"

namespace csrl {

enum Part : std::uint8_t { kKernel, kBias, kScale, kShift };

// `parts` are kernel[inputs, outputs], bias[outputs], and LayerNorm's scale and shift or else null.
struct Layer {
  Index inputs = 0;
  Index outputs = 0;
  std::array<float*, 4> parts{};

  [[nodiscard]] bool Normalised() const { return parts[kScale] != nullptr; }
  [[nodiscard]] Index Size(std::size_t part) const {
    if (parts[part] == nullptr) return 0;
    return part == kKernel ? inputs * outputs : outputs;
  }
};

using Network = std::vector<Layer>;

constexpr float kNormEpsilon = 1e-6F;  // Flax's.

inline void Copy(const Network& from, const Network& to) {
  for (std::size_t i = 0; i < from.size(); ++i) {
    for (std::size_t part = 0; part < 4; ++part)
      std::copy_n(from[i].parts[part], from[i].Size(part), to[i].parts[part]);
  }
}

inline void Clear(const Layer& layer) {
  for (std::size_t part = 0; part < 4; ++part) std::fill_n(layer.parts[part], layer.Size(part), 0.0F);
}

// Room for arrays with the shapes of a layer's.
inline Layer Like(Layer layer, Scratch& scratch) {
  for (std::size_t part = 0; part < 4; ++part) {
    if (layer.parts[part] != nullptr) layer.parts[part] = scratch.Floats(layer.Size(part));
  }
  return layer;
}

// The hidden units of one example, from the layer's sums, in place.
inline void ActivateRow(const Layer& layer, float* x) {
  const auto count = static_cast<float>(layer.outputs);
  if (layer.Normalised()) {
    float mean = 0;
    float variance = 0;
    for (Index i = 0; i < layer.outputs; ++i) mean += x[i] / count;
    for (Index i = 0; i < layer.outputs; ++i) variance += (x[i] - mean) * (x[i] - mean) / count;
    const float inverse = 1 / std::sqrt(variance + kNormEpsilon);
    for (Index i = 0; i < layer.outputs; ++i) {
      x[i] = (x[i] - mean) * inverse * layer.parts[kScale][i] + layer.parts[kShift][i];
    }
  }
  for (Index i = 0; i < layer.outputs; ++i) x[i] = x[i] < 0 ? 0 : x[i];
}

// A network's outputs for one example. If there are `spreads`, every layer but the first has one, and
// `noise` holds a draw for each one's inputs and then its outputs.
inline float* ForwardRow(const Network& network, const Network& spreads, const float* noise, const float* x,
                         Scratch& scratch) {
  float* y = nullptr;
  for (std::size_t i = 0; i < network.size(); ++i, x = y) {
    const Layer& layer = network[i];
    y = scratch.Floats(layer.outputs);
    MultiplyRow(x, layer.parts[kKernel], layer.parts[kBias], y, layer.inputs, layer.outputs);
    if (i > 0 && !spreads.empty()) {  // For one example, a second product costs less than a perturbed kernel.
      const Layer& spread = spreads[i - 1];
      float* const shaken = scratch.Floats(layer.inputs);
      float* const change = scratch.Floats(layer.outputs);
      for (Index j = 0; j < layer.inputs; ++j) shaken[j] = x[j] * noise[j];
      MultiplyRow(shaken, spread.parts[kKernel], spread.parts[kBias], change, layer.inputs, layer.outputs);
      for (Index j = 0; j < layer.outputs; ++j) y[j] += change[j] * noise[layer.inputs + j];
      noise += layer.inputs + layer.outputs;
    }
    if (i + 1 < network.size() || layer.Normalised()) ActivateRow(layer, y);
  }
  return y;
}

// The activations of one batch in any network of a given shape, and the gradients that follow from them.
class Pass {
 public:
  Pass(const Network& shape, Index batch, Scratch& scratch) : batch_(batch), columns_(Padded(batch)) {
    Index widest = 0;
    stages_.reserve(shape.size());
    input_ = scratch.Rows(shape.front().inputs, batch);
    std::fill_n(input_.data, shape.front().inputs * columns_, 0.0F);
    for (const Layer& layer : shape) {
      Stage stage{scratch.Rows(layer.outputs, batch), scratch.Rows(layer.outputs, batch), {}, nullptr};
      if (layer.Normalised()) {
        stage.standard = scratch.Rows(layer.outputs, batch);
        stage.inverse_spread = scratch.Floats(batch);
      }
      stages_.push_back(stage);
      widest = std::max(widest, Padded(layer.outputs));
    }
    by_example_ = scratch.Floats(batch * widest);
    band_size_ = kBand * widest;
    band_ = scratch.Floats(band_size_);
  }

  // x[batch, inputs].
  void Feed(const float* x, Index inputs) const { Transpose(x, inputs, input_, batch_, inputs); }

  // Works out the outputs of the first `count` layers.
  void Forward(const Network& network, std::size_t count) const {
    for (std::size_t i = 0; i < count; ++i) {
      const Layer& layer = network[i];
      const bool hidden = i + 1 < network.size();
      Multiply({layer.parts[kKernel], 1, layer.outputs}, Input(i), stages_[i].output, layer.outputs, columns_,
               layer.inputs, {layer.parts[kBias], hidden && !layer.Normalised()});
      if (layer.Normalised()) Normalise(layer, stages_[i]);
    }
  }

  [[nodiscard]] Matrix Input(std::size_t layer) const {
    return layer == 0 ? input_ : stages_[layer - 1].output;
  }
  [[nodiscard]] Matrix Output() const { return stages_.back().output; }

  // The loss's gradient by a layer's output, before any ReLU. Whoever calls `Backward` fills in the top one.
  [[nodiscard]] Matrix Gradient(std::size_t layer) const { return stages_[layer].gradient; }

  // Goes back through the first `count` layers, and gives each stretch of the weights' gradient to
  // `take(layer, part, offset, gradient, size)` while it is in the cache. `take` may change those weights.
  template <typename Take>
  void Backward(const Network& network, std::size_t count, const Take& take) const {
    for (std::size_t i = count; i-- > 0;) {
      const Layer& layer = network[i];
      const Matrix gradient = stages_[i].gradient;
      if (layer.Normalised()) {
        Denormalise(layer, stages_[i], band_, band_ + layer.outputs);
        take(i, kScale, 0, band_, layer.outputs);
        take(i, kShift, 0, band_ + layer.outputs, layer.outputs);
      }
      if (i > 0) {
        Multiply({layer.parts[kKernel], layer.outputs, 1}, gradient, stages_[i - 1].gradient, layer.inputs,
                 columns_, layer.outputs, {nullptr, false, Input(i).data});
      }
      const Matrix by_example{by_example_, Padded(layer.outputs)};
      Transpose(gradient.data, gradient.stride, by_example, layer.outputs, batch_);
      const float one = 1;
      Multiply({&one, 0, 0}, by_example, {band_, by_example.stride}, 1, by_example.stride, batch_);
      take(i, kBias, 0, band_, layer.outputs);
      const Index band = band_size_ / by_example.stride / kTileRows * kTileRows;
      for (Index row = 0; row < layer.inputs; row += band) {
        const Index rows = std::min(band, layer.inputs - row);
        Multiply({Input(i).Row(row), columns_, 1}, by_example, {band_, by_example.stride}, rows,
                 by_example.stride, batch_);
        CloseGaps(rows, layer.outputs);
        take(i, kKernel, row * layer.outputs, band_, rows * layer.outputs);
      }
    }
  }

 private:
  static constexpr Index kBand = 2 * Index{kTileRows};  // Rows of the widest kernel's gradient made at once.

  struct Stage {
    Matrix output;
    Matrix gradient;
    Matrix standard;        // With LayerNorm, the sums at mean 0 and variance 1.
    float* inverse_spread;  // With LayerNorm, what each example's were multiplied by.
  };

  // Takes the padding out from between the band's rows.
  void CloseGaps(Index rows, Index width) const {
    if (width == Padded(width)) return;
    for (Index row = 1; row < rows; ++row) {
      for (Index at = 0; at < width; at += kLanes)
        Store(band_ + row * width + at, Load(band_ + row * Padded(width) + at));
    }
  }

  void Normalise(const Layer& layer, const Stage& stage) const {
    const auto count = static_cast<float>(layer.outputs);
    for (Index at = 0; at < columns_; at += kLanes) {
      Vec mean{};
      Vec variance{};
      for (Index i = 0; i < layer.outputs; ++i) mean += Load(stage.output.Row(i) + at);
      mean /= count;
      for (Index i = 0; i < layer.outputs; ++i) {
        const Vec deviation = Load(stage.output.Row(i) + at) - mean;
        variance += deviation * deviation;
      }
      for (Index lane = 0; lane < kLanes; ++lane) {
        stage.inverse_spread[at + lane] = 1 / std::sqrt(variance[lane] / count + kNormEpsilon);
      }
      for (Index i = 0; i < layer.outputs; ++i) {
        const Vec standard = (Load(stage.output.Row(i) + at) - mean) * Load(stage.inverse_spread + at);
        Store(stage.standard.Row(i) + at, standard);
        Store(stage.output.Row(i) + at,
              AtLeast(standard * layer.parts[kScale][i] + layer.parts[kShift][i], Vec{}));
      }
    }
  }

  // Takes a stage's gradient back through LayerNorm, and gives those of its scale and shift.
  void Denormalise(const Layer& layer, const Stage& stage, float* by_scale, float* by_shift) const {
    for (Index i = 0; i < layer.outputs; ++i) {
      float scale = 0;
      float shift = 0;
      for (Index b = 0; b < batch_; ++b) {
        scale += stage.gradient.Row(i)[b] * stage.standard.Row(i)[b];
        shift += stage.gradient.Row(i)[b];
      }
      by_scale[i] = scale;
      by_shift[i] = shift;
    }
    const auto count = static_cast<float>(layer.outputs);
    for (Index at = 0; at < columns_; at += kLanes) {
      const auto scaled = [&](Index i) { return Load(stage.gradient.Row(i) + at) * layer.parts[kScale][i]; };
      Vec mean{};
      Vec slope{};
      for (Index i = 0; i < layer.outputs; ++i) {
        mean += scaled(i);
        slope += scaled(i) * Load(stage.standard.Row(i) + at);
      }
      for (Index i = 0; i < layer.outputs; ++i) {
        const Vec centred = scaled(i) - (mean + slope * Load(stage.standard.Row(i) + at)) / count;
        Store(stage.gradient.Row(i) + at, centred * Load(stage.inverse_spread + at));
      }
    }
  }

  Index batch_;
  Index columns_;
  Matrix input_;
  std::vector<Stage> stages_;
  float* by_example_;
  Index band_size_;
  float* band_;
};

}  // namespace csrl
