// RNN, GRU and LSTM. The input projection of all time steps is hoisted out of the loop as one GEMM, which
// leaves the recurrent GEMM and the gates in each iteration. Sequences that have ended keep their state by a
// select. A layer with the usual gates becomes one op::Recurrent instead, if the target has a kernel for it.

#include "lower/control/recurrence.h"
#include "lower/idioms.h"
#include "lower/layers/quantization.h"
#include "lower/math/activations.h"

namespace ingot::lowering {
namespace {

/// The activations that take an alpha or a beta use up those lists in order.
std::vector<Activation> with_parameters(const Context& c, const std::vector<std::string>& names) {
  std::vector<Activation> activations(names.begin(), names.end());
  const auto hand_out = [&](const char* attribute, int number, double Activation::* field) {
    const std::vector<double> given = c.reals(attribute);
    std::size_t used = 0;
    for (Activation& f : activations) {
      if (f.parameters > number && used < given.size()) f.*field = given[used++];
    }
  };
  hand_out("activation_alpha", 0, &Activation::alpha);
  hand_out("activation_beta", 1, &Activation::beta);
  return activations;
}

/// What RNN, GRU and LSTM share. Both directions advance in one loop: a state is [directions, batch, hidden],
/// and the reverse direction's rows are in reverse order.
class Network {
 public:
  /// Gives the next states from the current ones, this step's projected input, and the weights.
  using Cell = std::function<std::vector<Value>(Builder&, const std::vector<Value>& state, Value input,
                                                const std::vector<Value>& weights)>;

  Network(Context& c, int gates, const std::vector<std::string>& default_activations)
      : c_(c),
        b_(c.b),
        direction_(c.choice("direction", {"forward", "reverse", "bidirectional"})),
        directions_(direction_ == "bidirectional" ? 2 : 1),
        x_(time_major(c.input(0, 3))),
        is_quantized_(c.node.op_type == "DynamicQuantizeLSTM"),
        hidden_(c.input(2, 3).dim(is_quantized_ ? 1 : 2)),
        width_(hidden_ * gates),
        roles_(default_activations.size()) {
    INGOT_REQUIRE(decide_equal(hidden_, c.integer("hidden_size", hidden_.sample())),
                  "hidden_size is {}, but R is {}", c.integer("hidden_size"), c.input(2).type());
    const auto shape_for = [&](const Dim& inputs) {
      return is_quantized_ ? Shape{directions_, inputs, width_} : Shape{directions_, width_, inputs};
    };
    require_shape(c.input(1), shape_for(x_.dim(2)), "W");
    require_shape(c.input(2), shape_for(hidden_), "R");
    if (c.has_input(3)) require_shape(c.input(3), {directions_, 2 * width_}, "B");
    const std::vector<std::string> names =
        c.has("activations") ? c.strings("activations") : default_activations;
    INGOT_REQUIRE(names.size() == roles_ || names.size() == 2 * roles_,
                  "each direction takes {} activations, but there are {}", roles_, names.size());
    activations_ = with_parameters(c, names);
  }

  const Dim& hidden() const { return hidden_; }
  int directions() const { return directions_; }
  /// [directions, hidden, gates * hidden]
  Value recurrent_weights() const { return transposed(b_, c_.input(2)); }

  bool is_quantized() const { return is_quantized_; }

  /// The codes of W (0) or R (1), with scales and zero points as [directions, 1, 1 or gates * hidden].
  Quantized quantized_weights(int which) const {
    const auto parameter = [&](int number) {
      const Value given = c_.input(number);
      require_shape(given, given.rank() == 1 ? Shape{directions_} : Shape{directions_, width_},
                    "the weights' scales and zero points");
      return b_.reshape(given, {directions_, 1, given.rank() == 1 ? 1 : width_});
    };
    return {c_.input(1 + which), parameter(8 + 2 * which), parameter(9 + 2 * which)};
  }

  /// The input's bias (0) or the state's (1), as [directions, 1, gates * hidden].
  Value bias(int which) const {
    return insert_axis(
        b_,
        c_.has_input(3) ? chunk(b_, c_.input(3), 1, which, 2) : b_.full(x_.dtype(), {directions_, width_}, 0),
        1);
  }

  Value gate(Builder& b, Value gates, int number) const {
    return b.slice(gates, 2, hidden_ * number, hidden_);
  }

  /// Applies each direction's activation for this role.
  Value activate(Builder& b, std::size_t role, Value x, bool clips = true) const {
    if (clips && c_.has("clip")) x = clamped(b, x, -c_.real("clip"), c_.real("clip"));
    const Activation& first = activations_[role];
    const Activation& second = activations_[activations_.size() - roles_ + role];
    if (directions_ == 1 || first == second) return first(b, x);
    return b.concat({first(b, b.slice(x, 0, 0, 1)), second(b, b.slice(x, 0, 1, 1))}, 0);
  }

  /// Whether each direction has these activations, and nothing is clipped.
  bool activates_by(const std::vector<std::string>& names) const {
    for (std::size_t i = 0; i < activations_.size(); ++i) {
      if (activations_[i] != Activation(names[i % roles_])) return false;
    }
    return !c_.has("clip");
  }

  /// The layer as a primitive, if the target wants it so. One step needs no more than a GEMM.
  std::optional<op::Recurrent> as_primitive(op::Recurrent::Cell cell) const {
    const op::Recurrent layer = {cell, direction_ == "reverse", c_.has_input(4), x_.dtype()};
    const auto& is_taken = c_.scope.session().request.takes_recurrent;
    const Value state = initial_state(5);
    const bool has_work = x_.dim(0) != 0 && x_.dim(0) != 1 && !is_empty(state);
    return !is_quantized_ && has_work && is_taken && is_taken(layer, state.type()) ? std::optional(layer)
                                                                                   : std::nullopt;
  }

  /// Sets the outputs from that primitive. `other` is its fourth operand, if it has one.
  void run(const op::Recurrent& layer, Value bias, Value other = {}) const {
    std::vector<Value> operands = {projected(bias), c_.input(2), initial_state(5)};
    if (other) operands.push_back(other);
    if (layer.has_lengths) operands.push_back(lengths());
    const std::vector<Value> results = b_.emit_all(layer, std::move(operands));
    c_.set_output(0, b_.move_axis(results[0], 1, c_.flag("layout") ? 0 : 2));
    for (int i = 1; i < std::ssize(results); ++i) c_.set_output(i, time_major(results[i]));
  }

  Value initial_state(int number) const {
    const Shape shape = {directions_, x_.dim(1), hidden_};
    const Value state =
        c_.has_input(number) ? time_major(c_.input(number, 3)) : b_.full(x_.dtype(), shape, 0);
    require_shape(state, shape, "an initial state");
    return state;
  }

  /// Sets the outputs: every step's hidden state, then each of the last states. `bias` joins the input's
  /// projection.
  void run(int state_count, Value bias, std::vector<Value> weights, const Cell& cell) const {
    Builder& b = b_;
    Recurrence start{.rows = {in_running_order(b.move_axis(projected(bias), 2, 1)), active_steps()},
                     .weights = std::move(weights)};
    for (int i = 0; i < state_count; ++i) start.state.push_back(initial_state(5 + i));

    const Recurrence result = recur(b, start, [&](Builder& body, const Recurrence& now) {
      Recurrence next{cell(body, now.state, now.rows[0], now.weights)};
      const Value is_active = now.rows[1];
      if (c_.wants(0)) next.rows = {is_active ? masked(body, is_active, next.state[0]) : next.state[0]};
      for (int i = 0; is_active && i < state_count; ++i)
        next.state[i] = body.select(is_active, next.state[i], now.state[i]);
      return next;
    });
    if (c_.wants(0))
      c_.set_output(0, b.move_axis(in_running_order(result.rows[0]), 2, c_.flag("layout") ? 0 : 2));
    for (int i = 0; i < state_count; ++i) c_.set_output(1 + i, time_major(result.state[i]));
  }

 private:
  /// [steps, batch, directions, gates * hidden]. An input that has the batch first is multiplied in that
  /// order, so that its rows are one matrix.
  Value projected(Value bias) const {
    const auto* transpose = x_.as<op::Transpose>();
    const int steps_axis = transpose != nullptr && transpose->permutation == std::vector{1, 0, 2} ? 1 : 0;
    const Value sums = b_.add(input_products(steps_axis == 1 ? x_.input(0) : x_), flattened(b_, bias));
    return b_.move_axis(replace_axes(b_, sums, 2, 3, {directions_, width_}), steps_axis, 0);
  }

  Value input_products(Value rows) const {
    if (!is_quantized_) return b_.matmul(rows, transposed(b_, merge_axes(b_, c_.input(1), 0, 2)));
    const Quantized x = quantized_dynamically(b_, rows);
    const Quantized w = quantized_weights(0);
    std::vector<Value> parts;
    for (int i = 0; i < directions_; ++i)
      parts.push_back(
          real_product(b_, x, {pick(b_, w.values, 0, i), pick(b_, w.scale, 0, i), pick(b_, w.zero, 0, i)}));
    return b_.concat(std::move(parts), 2);
  }

  /// Undoes, or applies, the layout that has the batch first.
  Value time_major(Value x) const { return c_.flag("layout") ? b_.move_axis(x, 0, 1) : x; }

  /// Reverses time for the reverse direction of [steps, directions, ...].
  Value in_running_order(Value rows) const {
    if (directions_ == 1) return direction_ == "reverse" ? reversed(b_, rows, 0) : rows;
    return b_.concat({b_.slice(rows, 1, 0, 1), reversed(b_, b_.slice(rows, 1, 1, 1), 0)}, 1);
  }

  /// Whether each step is within its sequence's length; null if all are.
  Value active_steps() const {
    if (!c_.has_input(4)) return {};
    return in_running_order(b_.broadcast(b_.less(positions(b_, x_.dim(0), 0, 4), placed(b_, lengths(), 2, 4)),
                                         {x_.dim(0), directions_, x_.dim(1), 1}));
  }

  Value lengths() const {
    require_shape(c_.input(4), {x_.dim(1)}, "the sequence lengths");
    return checked_position(b_, c_.input(4), x_.dim(0) + 1);
  }

  Context& c_;
  Builder& b_;
  std::string direction_;
  int directions_;
  Value x_;
  bool is_quantized_;
  Dim hidden_;
  Dim width_;
  std::size_t roles_;
  std::vector<Activation> activations_;
};

using Values = std::vector<Value>;
using Kind = op::Recurrent::Cell;

void rnn(Context& c) {
  const Network net(c, 1, {"Tanh"});
  const Value bias = c.b.add(net.bias(0), net.bias(1));
  if (const bool is_tanh = net.activates_by({"Tanh"}); is_tanh || net.activates_by({"Relu"})) {
    if (const auto layer = net.as_primitive(is_tanh ? Kind::tanh : Kind::relu)) return net.run(*layer, bias);
  }
  net.run(1, bias, {net.recurrent_weights()},
          [&](Builder& b, const Values& state, Value input, const Values& weights) {
            return Values{net.activate(b, 0, b.add(b.matmul(state[0], weights[0]), input))};
          });
}

void gru(Context& c) {
  enum Gate : std::uint8_t { update, reset, candidate };
  const Network net(c, 3, {"Sigmoid", "Tanh"});
  const Dim& hidden = net.hidden();
  const bool resets_last = c.flag("linear_before_reset");
  if (const auto layer =
          resets_last && net.activates_by({"Sigmoid", "Tanh"}) ? net.as_primitive(Kind::gru) : std::nullopt) {
    // Only the candidate's bias has to stay with its product.
    const Value of_openings = padded(c.b, c.b.slice(net.bias(1), 2, 0, 2 * hidden), 2, 0, hidden);
    return net.run(*layer, c.b.add(net.bias(0), of_openings),
                   pick(c.b, net.gate(c.b, net.bias(1), candidate), 1, 0));
  }
  const Value bias = resets_last ? net.bias(0) : c.b.add(net.bias(0), net.bias(1));
  net.run(1, bias, {net.recurrent_weights(), resets_last ? net.bias(1) : Value()},
          [&](Builder& b, const Values& state, Value input, const Values& weights) {
            const Value h = state[0];
            const Value recurrent = resets_last ? b.add(b.matmul(h, weights[0]), weights[1])
                                                : b.matmul(h, b.slice(weights[0], 2, 0, 2 * hidden));
            const auto opening = [&](Gate gate) {
              return net.activate(b, 0, b.add(net.gate(b, recurrent, gate), net.gate(b, input, gate)));
            };
            const Value memory = resets_last
                                     ? b.mul(opening(reset), net.gate(b, recurrent, candidate))
                                     : b.matmul(b.mul(opening(reset), h), net.gate(b, weights[0], candidate));
            const Value fresh = net.activate(b, 1, b.add(memory, net.gate(b, input, candidate)));
            return Values{b.add(b.mul(b.sub(1, opening(update)), fresh), b.mul(opening(update), h))};
          });
}

void lstm(Context& c) {
  enum Gate : std::uint8_t { in, out, forget, candidate };
  const Network net(c, 4, {"Sigmoid", "Tanh", "Tanh"});
  if (c.has_input(7)) require_shape(c.input(7), {net.directions(), 3 * net.hidden()}, "P");
  const Value peepholes = c.has_input(7) ? insert_axis(c.b, c.input(7), 1) : Value();
  const Value bias = c.b.add(net.bias(0), net.bias(1));
  const bool is_usual =
      !peepholes && !c.flag("input_forget") && net.activates_by({"Sigmoid", "Tanh", "Tanh"});
  if (const auto layer = is_usual ? net.as_primitive(Kind::lstm) : std::nullopt)
    return net.run(*layer, bias, net.initial_state(6));
  const Quantized r = net.is_quantized() ? net.quantized_weights(1) : Quantized{net.recurrent_weights()};
  net.run(2, bias, {r.values, peepholes, r.scale, r.zero},
          [&](Builder& b, const Values& state, Value input, const Values& weights) {
            const Value recurrent = net.is_quantized()
                                        ? real_product(b, quantized_dynamically(b, state[0], /*kept_axes=*/1),
                                                       {weights[0], weights[2], weights[3]})
                                        : b.matmul(state[0], weights[0]);
            const Value gates = b.add(recurrent, input);
            const auto opening = [&](Gate gate, Value cell) {
              const Value sum = net.gate(b, gates, gate);
              return net.activate(b, 0,
                                  weights[1] ? b.add(sum, b.mul(net.gate(b, weights[1], gate), cell)) : sum);
            };
            const Value admitted = opening(in, state[1]);
            const Value retained = c.flag("input_forget") ? b.sub(1, admitted) : opening(forget, state[1]);
            const Value cell = b.add(b.mul(retained, state[1]),
                                     b.mul(admitted, net.activate(b, 1, net.gate(b, gates, candidate))));
            return Values{b.mul(opening(out, cell), net.activate(b, 2, cell, /*clips=*/false)), cell};
          });
}

}  // namespace

void add_recurrent(OperatorTable& table) {
  table.add("RNN", rnn);
  table.add("GRU", gru);
  table.add("LSTM", lstm);
  table.add("com.microsoft.DynamicQuantizeLSTM", lstm);
}

}  // namespace ingot::lowering
