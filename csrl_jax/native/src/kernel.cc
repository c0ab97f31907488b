// The functions that XLA calls. `calls.py` passes their arrays in the order in which they are read here.
#include <exception>

#include "call.h"
#include "dqn.h"
#include "heads.h"
#include "pqn.h"
#include "rainbow.h"

namespace csrl {
namespace {

enum Head : std::uint8_t { kPlain, kAtoms, kShared, kLambda };

// The first `normalised` layers have LayerNorm. `option` is whether DQN is double, or the number of Rainbow's
// atoms or of PQN's heads.
struct Attributes {
  Index head;
  Index layers;
  Index normalised;
  Index option;
};

Index ActionsOf(const Network& means, Index atoms) {
  const Index outputs = means.back().outputs;
  Require(means.size() > 1 && atoms > 1 && outputs % atoms == 0 && outputs > atoms,
          "a noisy last layer with the atoms of a value and of each action");
  return outputs / atoms - 1;
}

// The last layer's outputs at some rows of a table of inputs. The row -1 gives zeros.
void ForwardRows(Call& call, const Network& network, Scratch& scratch) {
  constexpr Index kBatch = 64;
  const Index inputs = network.front().inputs;
  const Index width = network.back().outputs;
  const Index held = call.Axis(1);
  const float* const x = call.In({held, inputs});
  const Index count = call.Axis(0);
  const std::int32_t* const given = call.Indices({count}, held, "each row to lie within the table", -1);
  float* const y = call.Out({count, width});
  call.End();
  if (count == 1 && given[0] >= 0) {
    std::copy_n(ForwardRow(network, {}, nullptr, x + given[0] * inputs, scratch), width, y);
    return;
  }
  const Index size = std::min(count, kBatch);
  const Pass pass(network, size, scratch);
  auto* const rows = scratch.Array<std::int32_t>(size);
  auto* const places = scratch.Array<Index>(size);
  std::fill_n(y, count * width, 0.0F);
  for (Index next = 0; next < count;) {
    Index found = 0;
    for (; next < count && found < size; ++next) {
      rows[found] = given[next];
      places[found] = next;
      found += given[next] >= 0 ? 1 : 0;
    }
    if (found == 0) break;
    std::fill(rows + found, rows + size, rows[0]);
    pass.Feed(x, rows);
    pass.Forward(network, network.size());
    for (Index b = 0; b < found; ++b) {
      for (Index j = 0; j < width; ++j) y[places[b] * width + j] = pass.Output().Row(j)[b];
    }
  }
}

// Each action's value at one input, or with no head the outputs at many.
void Forward(Call& call, const Attributes& attributes, Scratch& scratch) {
  const bool noisy = attributes.head == kAtoms;
  const Network network = call.Layers(attributes.layers, attributes.normalised);
  if (attributes.head == kPlain) {
    ForwardRows(call, network, scratch);
    return;
  }
  const float* const x = call.In({1, network.front().inputs});
  const Network spreads = noisy ? call.LayersLike(network, 1) : Network{};
  const float* const noise = noisy ? call.In({NoiseSize(spreads)}) : nullptr;
  float* const y = ForwardRow(network, spreads, noise, x, scratch);
  const Index width = network.back().outputs;
  if (noisy) {
    const Atoms atoms{attributes.option, call.Number(), call.Number()};
    const Index actions = ActionsOf(network, atoms.count);
    ExpectedValues(y, actions, atoms, call.Out({1, actions}), scratch);
  } else {
    const Index actions = call.Axis(1) - 1;
    const float* const rows = call.In({actions + 1, width});
    const float state = Dot(rows + actions * width, y, width) + call.Number();
    float* const values = call.Out({1, actions});
    for (Index a = 0; a < actions; ++a) values[a] = Dot(rows + a * width, y, width) + state;
  }
  call.End();
}

void RequireActions(const Burst& burst, Index actions) {
  const std::int32_t* const taken = burst.start.action;
  const auto is_action = [&](std::int32_t action) { return 0 <= action && action < actions; };
  Require(actions <= 0x1000000, "at most 2**24 actions");
  Require(std::all_of(taken, taken + burst.updates * burst.start.size, is_action),
          "each action to have an output");
}

// Gives the mean loss, and the mean value in the reward's units.
void TrainDqn(Call& call, const Burst& burst, bool doubled, Scratch& scratch) {
  const Index size = burst.start.size;
  const Index actions = burst.network.weights.back().outputs;
  const DqnSettings settings{call.In<std::uint8_t>({burst.updates, size, actions}),
                             call.Number(),
                             call.Number(),
                             call.Number(),
                             call.Number(),
                             doubled};
  float* const loss = call.Out({});
  float* const value = call.Out({});
  call.End();
  RequireActions(burst, actions);
  Dqn trainer(settings, burst.network, size, scratch);
  burst.Train(trainer);
  const auto count = static_cast<float>(burst.updates * size);
  *loss = trainer.LossSum() / count;
  *value = settings.value_scale * trainer.ValueSum() / count;
}

// Gives each transition's loss, and the mean of its target.
void TrainRainbow(Call& call, const Burst& burst, Index atoms, Scratch& scratch) {
  const Index size = burst.start.size;
  const Index actions = ActionsOf(burst.network.weights, atoms);
  const Trained spreads = call.WithCopies(call.LayersLike(burst.network.weights, 1));
  const RainbowSettings settings{actions,
                                 call.In<std::uint8_t>({burst.updates, size, actions}),
                                 call.In({burst.updates, size}),
                                 call.In({NoiseSize(spreads.weights)}),
                                 call.In({burst.updates, NoiseSize(spreads.weights)}),
                                 call.Number(),
                                 {atoms, call.Number(), call.Number()},
                                 call.Out({burst.updates, size}),
                                 call.Out({burst.updates, size})};
  call.End();
  RequireActions(burst, actions);
  const Rainbow trainer(settings, burst.network, spreads, size, scratch);
  burst.Train(trainer, spreads);
}

// Gives the sums of `HeadTrainer`.
void TrainHeads(Call& call, const Burst& burst, Scratch& scratch) {
  const Index size = burst.start.size;
  const Index width = burst.network.weights.back().outputs;
  const Trained heads = call.StackedHeads(width);
  const Index count = heads.weights[0].outputs;
  const Index actions = Heads(heads.weights[0], width).actions;
  const HeadMasks masks{call.In<std::uint8_t>({burst.updates, size, count}),
                        call.In<std::uint32_t>({burst.updates, size, count, (actions + 31) / 32})};
  float* const sums = call.Out({count, HeadTrainer::kSums});
  call.End();
  RequireActions(burst, actions);
  const HeadTrainer trainer(burst.network, heads, masks, size, sums, scratch);
  burst.Train(trainer, heads);
}

// Gives the sum of each head's losses. It changes nothing unless it is due.
void TrainPqn(Call& call, const Attributes& attributes, Scratch& scratch) {
  const bool due = *call.In<std::uint8_t>({}) != 0;
  std::int32_t& count = call.Member();
  const Network weights = call.Layers(attributes.layers, attributes.normalised);
  const Trained network{weights, call.LayersLike(weights), call.LayersLike(weights), {}};
  const Index held = call.Axis(1);
  const float* const x = call.In({held, weights.front().inputs});
  const Index steps = call.Axis(0);
  const std::int32_t* const rows = call.Indices({steps}, held, "each row to lie within the table");
  const Index updates = call.Axis(1);
  const Index size = call.Axis(0);
  const Index heads = attributes.option;
  Require(heads > 0 && weights.back().outputs % heads == 0, "as many outputs for each head");
  const Lesson lesson{updates,
                      size,
                      heads,
                      call.Indices({updates, size}, steps, "each batch to lie within the rollout"),
                      call.Indices({steps}, weights.back().outputs / heads, "each action to have an output"),
                      call.In({steps, heads}),
                      call.In<std::uint8_t>({steps, heads}),
                      call.Number(),
                      call.Number(),
                      call.Out({heads})};
  call.End();
  std::fill_n(lesson.losses, heads, 0.0F);
  if (!due) return;
  Examples obs(steps, weights.front().inputs, scratch);
  obs.Set(x, rows);
  lesson.Teach(network, count, obs, scratch);
}

void Train(Call& call, const Attributes& attributes, Scratch& scratch) {
  if (attributes.head == kLambda) {
    TrainPqn(call, attributes, scratch);
    return;
  }
  const Burst burst = call.Training(attributes.layers, attributes.normalised);
  if (attributes.head == kAtoms) {
    TrainRainbow(call, burst, attributes.option, scratch);
  } else if (attributes.head == kShared) {
    TrainHeads(call, burst, scratch);
  } else {
    TrainDqn(call, burst, attributes.option != 0, scratch);
  }
}

ffi::Error Dispatch(ffi::RemainingArgs arguments, ffi::RemainingRets results, bool trains, Index head,
                    Index layers, Index normalised, Index option) {
  try {
    Call call(arguments, results);
    Scratch scratch;
    (trains ? Train : Forward)(call, {head, layers, normalised, option}, scratch);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

}  // namespace
}  // namespace csrl

XLA_FFI_DEFINE_HANDLER_SYMBOL(CsrlKernel, csrl::Dispatch,
                              xla::ffi::Ffi::Bind()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<bool>("trains")
                                  .Attr<std::int64_t>("head")
                                  .Attr<std::int64_t>("layers")
                                  .Attr<std::int64_t>("normalised")
                                  .Attr<std::int64_t>("option"));
