// Dense layers, forwards and backwards. `learners/network.py` is the reference.
//
// Activations have a row for each unit and a column for each example. Weights are then read one at a
// time, as Flax lays them out, so no width needs padding and no kernel is ever transposed. A first
// layer whose inputs are sparse works by example instead, and adds up only the rows of those that are set.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

#include "products.h"
#include "scratch.h"
#include "sparse.h"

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
  Examples example(1, network.front().inputs, scratch);
  example.Set(x);
  float* y = nullptr;
  for (std::size_t i = 0; i < network.size(); ++i, x = y) {
    const Layer& layer = network[i];
    y = scratch.Floats(layer.outputs);
    if (i == 0 && example.Sparse()) {
      Combine(example.Entries(0), layer.parts[kKernel], layer.outputs, nullptr, y, layer.outputs);
      for (Index j = 0; j < layer.outputs; ++j) y[j] += layer.parts[kBias][j];
    } else {
      MultiplyRow(x, layer.parts[kKernel], layer.parts[kBias], y, layer.inputs, layer.outputs);
    }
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
  Pass(const Network& shape, Index batch, Scratch& scratch)
      : batch_(batch),
        columns_(Padded(batch)),
        inputs_(shape.front().inputs),
        own_(batch, inputs_, scratch),
        by_input_{scratch.Floats(inputs_ * Padded(shape.front().outputs)), Padded(shape.front().outputs)},
        lines_(scratch.Array<Line>(batch)),
        gathered_(scratch.Floats(batch * inputs_)),
        ones_(scratch.Floats(batch)) {
    Index widest = 0;
    stages_.reserve(shape.size());
    input_ = scratch.Rows(inputs_, batch);
    std::fill_n(ones_, batch, 1.0F);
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
    ClearPadding(input_, inputs_);
    band_size_ = kBand * widest;
    band_ = scratch.Floats(band_size_);
  }

  // Some `rows` of x[:, inputs], or else its first ones.
  void Feed(const float* x, const std::int32_t* rows = nullptr) const {
    own_.Set(x, rows);
    Feed(own_, nullptr);
  }

  // The examples that are `picked`, or else the first ones.
  void Feed(const Examples& examples, const std::int32_t* picked) const {
    sparse_ = examples.Sparse();
    const bool scattered = picked != nullptr || examples.Scattered();
    for (Index b = 0; b < batch_ && (sparse_ || scattered); ++b) {
      const Index example = picked != nullptr ? picked[b] : b;
      if (sparse_) {
        lines_[b] = examples.Entries(example);
      } else {
        std::copy_n(examples.Row(example), inputs_, gathered_ + b * inputs_);
      }
    }
    if (!sparse_) Transpose(scattered ? gathered_ : examples.Row(0), inputs_, input_, batch_, inputs_);
  }

  // Works out the outputs of the first `count` layers.
  void Forward(const Network& network, std::size_t count) const {
    for (std::size_t i = 0; i < count; ++i) {
      const Layer& layer = network[i];
      const bool relu = i + 1 < network.size() && !layer.Normalised();
      if (i == 0 && sparse_) {
        AddUpRows(layer, relu);
      } else {
        Multiply({layer.parts[kKernel], 1, layer.outputs}, Input(i), stages_[i].output, layer.outputs,
                 columns_, layer.inputs, {layer.parts[kBias], relu});
      }
      if (layer.Normalised()) Normalise(layer, stages_[i]);
    }
  }

  // The first layer's is not there if the inputs are sparse.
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
      const bool sparse = i == 0 && sparse_;
      if (sparse) SpreadRows(by_example);
      const Index band = band_size_ / by_example.stride / kTileRows * kTileRows;
      for (Index row = 0; row < layer.inputs; row += band) {
        const Index rows = std::min(band, layer.inputs - row);
        float* const part = sparse ? by_input_.Row(row) : band_;
        if (!sparse) {
          Multiply({Input(i).Row(row), input_.stride, 1}, by_example, {part, by_example.stride}, rows,
                   by_example.stride, batch_);
        }
        CloseGaps(part, rows, layer.outputs);
        take(i, kKernel, row * layer.outputs, part, rows * layer.outputs);
        if (sparse) std::fill_n(part, rows * by_example.stride, 0.0F);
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

  void ClearPadding(Matrix matrix, Index rows) const {
    if (batch_ == columns_) return;
    for (Index row = 0; row < rows; ++row)
      std::fill(matrix.Row(row) + batch_, matrix.Row(row) + columns_, 0.0F);
  }

  // The first layer's outputs, from sparse inputs.
  void AddUpRows(const Layer& layer, bool relu) const {
    const Index width = layer.outputs;
    for (Index b = 0; b < batch_; ++b) {
      Fetch(lines_[std::min(b + 3, batch_ - 1)]);
      Combine(lines_[b], layer.parts[kKernel], width, layer.parts[kBias], by_example_ + b * width, width);
    }
    for (Index at = 0; relu && at < batch_ * width; at += kLanes)
      Store(by_example_ + at, AtLeast(Load(by_example_ + at), Vec{}));
    Transpose(by_example_, width, stages_[0].output, batch_, width);
    ClearPadding(stages_[0].output, width);
  }

  void SpreadRows(Matrix by_example) const {
    if (!std::exchange(cleared_, true)) std::fill_n(by_input_.data, inputs_ * by_input_.stride, 0.0F);
    for (Index b = 0; b < batch_; ++b) Spread(lines_[b], by_example.Row(b), by_input_);
  }

  // Takes the padding out from between a band's rows.
  static void CloseGaps(float* band, Index rows, Index width) {
    if (width == Padded(width)) return;
    for (Index row = 1; row < rows; ++row) {
      for (Index at = 0; at < width; at += kLanes)
        Store(band + row * width + at, Load(band + row * Padded(width) + at));
    }
  }

  // Calls `visit(width, at)` for groups of columns: several vectors where it can, so that their sums overlap.
  template <typename Visit>
  void EachGroup(const Visit& visit) const {
    Index at = 0;
    for (; at + 4 * kLanes <= columns_; at += 4 * kLanes) visit(std::integral_constant<int, 4>{}, at);
    for (; at < columns_; at += kLanes) visit(std::integral_constant<int, 1>{}, at);
  }

  void Normalise(const Layer& layer, const Stage& stage) const {
    const Index units = layer.outputs;
    const auto count = static_cast<float>(units);
    EachGroup([&](auto width, Index at) {
      const Matrix output{stage.output.data + at, stage.output.stride};
      const Matrix standard{stage.standard.data + at, stage.standard.stride};
      Vec mean[width] = {};
      Vec spread[width] = {};
      for (Index i = 0; i < units; ++i) Each<width>([&](int c) { mean[c] += output.At(i, c); });
      Each<width>([&](int c) { mean[c] /= count; });
      for (Index i = 0; i < units; ++i) {
        Each<width>([&](int c) { spread[c] += (output.At(i, c) - mean[c]) * (output.At(i, c) - mean[c]); });
      }
      float* const inverse = stage.inverse_spread + at;
      Each<width>([&](int c) { Store(inverse + c * kLanes, spread[c] / count + kNormEpsilon); });
      for (Index b = 0; b < width * kLanes; ++b) inverse[b] = 1 / std::sqrt(inverse[b]);
      Each<width>([&](int c) { spread[c] = Load(inverse + c * kLanes); });
      for (Index i = 0; i < units; ++i) {
        const float scale = layer.parts[kScale][i];
        const float shift = layer.parts[kShift][i];
        Each<width>([&](int c) {
          const Vec value = (output.At(i, c) - mean[c]) * spread[c];
          standard.At(i, c) = value;
          output.At(i, c) = AtLeast(value * scale + shift, Vec{});
        });
      }
    });
  }

  // Takes a stage's gradient back through LayerNorm, and gives those of its scale and shift.
  void Denormalise(const Layer& layer, const Stage& stage, float* by_scale, float* by_shift) const {
    const Index units = layer.outputs;
    const auto count = static_cast<float>(units);
    for (Index i = 0; i < units; ++i) {
      by_scale[i] = Dot(stage.gradient.Row(i), stage.standard.Row(i), batch_);
      by_shift[i] = Dot(stage.gradient.Row(i), ones_, batch_);
    }
    EachGroup([&](auto width, Index at) {
      const Matrix gradient{stage.gradient.data + at, stage.gradient.stride};
      const Matrix standard{stage.standard.data + at, stage.standard.stride};
      Vec mean[width] = {};
      Vec slope[width] = {};
      Vec inverse[width];
      for (Index i = 0; i < units; ++i) {
        Each<width>([&](int c) {
          const Vec scaled = gradient.At(i, c) * layer.parts[kScale][i];
          mean[c] += scaled;
          slope[c] += scaled * standard.At(i, c);
        });
      }
      Each<width>([&](int c) {
        mean[c] /= count;
        slope[c] /= count;
        inverse[c] = Load(stage.inverse_spread + at + c * kLanes);
      });
      for (Index i = 0; i < units; ++i) {
        const float scale = layer.parts[kScale][i];
        Each<width>([&](int c) {
          gradient.At(i, c) =
              (gradient.At(i, c) * scale - mean[c] - slope[c] * standard.At(i, c)) * inverse[c];
        });
      }
    });
  }

  Index batch_;
  Index columns_;
  Index inputs_;
  mutable Examples own_;
  mutable bool sparse_ = false;  // Whether the batch that was fed is in `lines_`, rather than in `input_`.
  Matrix by_input_;  // The first kernel's gradient from sparse inputs, once it has been `cleared_`.
  mutable bool cleared_ = false;
  Line* lines_;
  float* gathered_;
  float* ones_;
  Matrix input_;
  std::vector<Stage> stages_;
  float* by_example_;
  Index band_size_;
  float* band_;
};

}  // namespace csrl
