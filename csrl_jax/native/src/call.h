// Reading a call's arrays in order. Each is checked, so a wrong shape is an error and never a stray access.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <numeric>
#include <stdexcept>
#include <string>

#include "adam.h"
#include "burst.h"
#include "dense.h"
#include "xla/ffi/api/ffi.h"

namespace csrl {

namespace ffi = xla::ffi;

inline void Require(bool condition, const char* need) {
  if (!condition) throw std::invalid_argument(std::string("The native kernel needs ") + need + ".");
}

class Call {
 public:
  using Shape = std::initializer_list<Index>;

  Call(ffi::RemainingArgs arguments, ffi::RemainingRets results) : arguments_(arguments), results_(results) {}

  // The size of the next argument's axis, counted from its last.
  [[nodiscard]] Index Axis(std::size_t from_end) const {
    const auto sizes = Argument().dimensions();
    Require(from_end < sizes.size() && sizes[sizes.size() - 1 - from_end] > 0,
            "an array of more axes, none empty");
    return sizes[sizes.size() - 1 - from_end];
  }

  template <typename T = float>
  T* In(Shape shape) {
    const ffi::AnyBuffer buffer = Argument();
    return Checked<T>(buffer, shape, "argument", argument_++);
  }

  template <typename T = float>
  T* Out(Shape shape) {
    auto buffer = results_.get<ffi::AnyBuffer>(result_);
    Require(buffer.has_value(), "more results");
    return Checked<T>(**buffer, shape, "result", result_++);
  }

  // An argument that is also the next result.
  template <typename T = float>
  T* InOut(Shape shape) {
    T* const data = In<T>(shape);
    Require(Out<T>(shape) == data, "its weights to be updated in place");
    return data;
  }

  float Number() { return *In({}); }

  // Each layer's kernel and bias, and then the scale and shift of the first `normalised` of them. After
  // `Member`, the arrays are stacks, which are updated in place.
  Network Layers(Index count, Index normalised) {
    Require(count > 0, "at least one layer");
    Network network;
    network.reserve(static_cast<std::size_t>(count));
    for (Index i = 0; i < count; ++i) {
      const Index inputs = i == 0 ? Axis(1) : network.back().outputs;
      network.push_back(Parts({inputs, Axis(0), {}}, i < normalised));
    }
    return network;
  }

  // Layers of the same shapes as those of `like` from the `first`.
  Network LayersLike(const Network& like, std::size_t first = 0) {
    Network network;
    network.reserve(like.size());
    for (std::size_t i = first; i < like.size(); ++i) network.push_back(Parts(like[i], like[i].Normalised()));
    return network;
  }

  Trained WithCopies(const Network& weights) {
    return {weights, LayersLike(weights), LayersLike(weights), LayersLike(weights)};
  }

  // Reads which member of a stack of learners the call is about, and gives its count of updates.
  std::int32_t& Member() {
    member_ = *In<std::int32_t>({});
    members_ = Axis(0);
    Require(0 <= member_ && member_ < members_, "a learner's index to lie within the stack");
    std::int32_t& updates = InOut<std::int32_t>({members_})[member_];
    Require(0 <= updates && updates < INT32_MAX, "a count of updates that is not negative and can grow");
    return updates;
  }

  // An argument of indices, from `least` and below `limit`.
  const std::int32_t* Indices(Shape shape, Index limit, const char* need, Index least = 0) {
    const std::int32_t* const data = In<std::int32_t>(shape);
    const Index count = std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies<>());
    Require(std::all_of(data, data + count, [&](std::int32_t i) { return least <= i && i < limit; }), need);
    return data;
  }

  // What every burst's arguments begin with.
  Burst Training(Index layers, Index normalised) {
    const Index updates = Axis(2);
    const Index size = Axis(1);
    const Index inputs = Axis(0);
    Burst burst{updates,
                {0, size, inputs, In({updates, size, inputs}), In({updates, size, inputs}),
                 In<std::int32_t>({updates, size}), In({updates, size}), In({updates, size})},
                Number(),
                Number(),
                Member(),
                WithCopies(Layers(layers, normalised))};
    Require(burst.network.weights.front().inputs == inputs, "observations as wide as the first layer");
    return burst;
  }

  // The heads of a stack that has one member, over `width` features.
  Trained StackedHeads(Index width) {
    Require(members_ == 1, "a stack of one network with heads");
    const Index count = Axis(2);
    const Index rows = Axis(1);
    const auto next = [&]() -> Network {
      return {Layer{rows * width, count, {InOut({1, count, rows, width}), InOut({1, count})}}};
    };
    return {next(), next(), next(), next()};
  }

  void End() const {
    Require(argument_ == arguments_.size() && result_ == results_.size(), "fewer arguments or results");
  }

 private:
  static constexpr ffi::DataType TypeOf(const float* /*unused*/) { return ffi::F32; }
  static constexpr ffi::DataType TypeOf(const std::int32_t* /*unused*/) { return ffi::S32; }
  static constexpr ffi::DataType TypeOf(const std::uint32_t* /*unused*/) { return ffi::U32; }
  static constexpr ffi::DataType TypeOf(const std::uint8_t* /*unused*/) { return ffi::PRED; }

  [[nodiscard]] ffi::AnyBuffer Argument() const {
    const auto buffer = arguments_.get<ffi::AnyBuffer>(argument_);
    Require(buffer.has_value(), "more arguments");
    return *buffer;
  }

  [[noreturn]] static void Refuse(Shape shape, const char* kind, std::size_t place) {
    std::string sizes;
    for (const Index size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
    throw std::invalid_argument(std::string("The native kernel's ") + kind + " " + std::to_string(place) +
                                " has the wrong type, or a shape other than [" + sizes + "].");
  }

  template <typename T>
  static T* Checked(const ffi::AnyBuffer& buffer, Shape shape, const char* kind, std::size_t place) {
    T* const data = static_cast<T*>(buffer.untyped_data());
    const auto sizes = buffer.dimensions();
    if (buffer.element_type() != TypeOf(data) ||
        !std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end())) {
      Refuse(shape, kind, place);
    }
    return data;
  }

  Layer Parts(Layer layer, bool normalised) {
    const Index inputs = layer.inputs;
    const Index outputs = layer.outputs;
    const bool stacked = members_ > 0;
    layer.parts[kKernel] =
        stacked ? InOut({members_, inputs, outputs}) + member_ * inputs * outputs : In({inputs, outputs});
    for (std::size_t part = kBias; part <= (normalised ? kShift : kBias); ++part) {
      layer.parts[part] = stacked ? InOut({members_, outputs}) + member_ * outputs : In({outputs});
    }
    return layer;
  }

  ffi::RemainingArgs arguments_;
  ffi::RemainingRets results_;
  std::size_t argument_ = 0;
  std::size_t result_ = 0;
  Index members_ = 0;
  Index member_ = 0;
};

}  // namespace csrl
