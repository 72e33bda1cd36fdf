#include "ingot/linalg.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "api/linalg_plans.h"
#include "base/check.h"
#include "runtime/results.h"

namespace ingot::linalg {
namespace {

Tensor transposed(const Tensor& matrices) {
  std::vector<int> order(matrices.rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order.end()[-1], order.end()[-2]);
  return matrices.transposed(order);
}

bool is_column_major(const Tensor& matrices) {
  return !matrices.is_dense() && transposed(matrices).is_dense();
}

void require_matrices(const Tensor& x, std::string_view role) {
  if (!x.defined()) fail<InputError>("the {} holds no tensor", role);
  if (x.dtype() != DType::f32 && x.dtype() != DType::f64)
    fail<InputError>("the {} is {}, but must be float32 or float64", role, x);
  if (x.rank() < 2) fail<InputError>("the {} is {}, but must have at least two axes", role, x);
}

/// Checks the square matrix, and any right-hand side after it.
Extents result_shape(const std::vector<Tensor>& operands, bool left) {
  const Tensor& a = operands[0];
  require_matrices(a, "matrix");
  if (a.shape().back() != a.shape().end()[-2]) fail<InputError>("the matrix is {}, but must be square", a);
  if (operands.size() == 1) return a.shape();

  const Tensor& b = operands[1];
  require_matrices(b, "right-hand side");
  if (b.dtype() != a.dtype() || b.shape().end()[left ? -2 : -1] != a.shape().back()) {
    fail<InputError>("the right-hand side is {}, but must have the type of the matrix {} and as many {}", b,
                     a, left ? "rows" : "columns");
  }
  Extents shape = b.shape();
  if (a.rank() > b.rank()) shape.insert(shape.begin(), a.rank() - b.rank(), 1);
  for (int back = 3; back <= a.rank(); ++back) {
    const std::int64_t size = a.shape().end()[-back];
    std::int64_t& other = shape.end()[-back];
    if (size != other && size != 1 && other != 1)
      fail<InputError>("the batches of the matrix {} and the right-hand side {} do not broadcast", a, b);
    if (other == 1) other = size;
  }
  auto bytes = static_cast<std::int64_t>(size_of(a.dtype()));
  for (const std::int64_t size : shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes))
      fail<InputError>("the result would be {}{}, whose size overflows 64 bits", a.dtype(), shape);
  }
  return shape;
}

/// One call, from its operands to its results.
class Computation {
 public:
  Computation(Function function, std::vector<Tensor> operands, const Options& options)
      : options_(options),
        function_(function),
        operands_(std::move(operands)),
        shape_(result_shape(operands_, options.left || function != Function::solve_triangular)),
        home_(home_of(operands_)),
        engine_(choose_engine()),
        queue_(engine_, options.stream.value_or(0), false) {
    if (waits_) queue_.promise_wait();
    for (const Tensor& operand : operands_) queue_.admit_input(operand);
    const Tensor& out = options.out;
    if (!out.defined()) return;
    queue_.admit_buffer(out);
    if (out.dtype() != operands_[0].dtype() || out.shape() != shape_)
      fail<InputError>("out is {}, but the result is {}{}", out, operands_[0].dtype(), shape_);
    runtime::require_writable("out", out);
  }

  /// The plan's outputs, in the target's memory.
  std::vector<Tensor> run() {
    const DType dtype = operands_[0].dtype();
    if (std::ranges::count(shape_, 0) > 0)
      return {Tensor::empty(dtype, shape_),
              Tensor::zeros(DType::i64, Extents(shape_.begin(), shape_.end() - 2))};

    Problem problem = {.function = function_,
                       .dtype = dtype,
                       .upper = options_.upper,
                       .left = options_.left,
                       .unit_diagonal = options_.unit_diagonal && function_ == Function::solve_triangular,
                       .check = options_.check && function_ != Function::cholesky};
    std::vector<Tensor> inputs;
    for (const Tensor& operand : operands_) {
      const bool turns = is_column_major(operand);
      inputs.push_back(turns ? transposed(operand) : operand);
      problem.operands.push_back({inputs.back().shape(), turns});
    }
    queue_.make_usable(inputs);
    std::vector<Tensor> outputs = {result_memory(inputs, problem)};
    const Plan plan = plan_for(engine_, problem, queue_);
    if (plan.outputs.size() > 1)
      outputs.push_back(queue_.allocate(plan.outputs[1].dtype, samples(plan.outputs[1].shape)));
    queue_.run(plan.executable, inputs, outputs, {});
    if (problem.transposes_result) outputs[0] = transposed(outputs[0]);
    return outputs;
  }

  Tensor on_host(const Tensor& tensor) { return queue_.on_host(tensor); }

  /// Puts a result in `out` if that is defined, and otherwise where the operands are.
  Tensor deliver(const Tensor& result, Tensor out) {
    if (!out.defined()) {
      const bool is_home = home_ ? !result.on_host() && result.device() == home_ : result.on_host();
      out = is_home ? result
            : home_
                ? home_->allocate(result.dtype(), result.shape(), Memory::device, options_.stream.value_or(0))
                : Tensor::empty(result.dtype(), result.shape());
    }
    if (out.data() != result.data()) queue_.copy(result, out);
    if (out.on_host()) waits_ = true;
    return out;
  }

  void finish(std::initializer_list<Tensor*> results) {
    if (waits_) return queue_.wait();
    for (Tensor* result : results) queue_.mark_queued(*result);
  }

  /// Such as "the matrix" or "matrix 3 of the batch".
  std::string name_of(std::int64_t matrix, std::string_view noun) const {
    return shape_.size() > 2 ? text("{} {} of the batch", noun, matrix) : text("the {}", noun);
  }

 private:
  static std::shared_ptr<Device> home_of(const std::vector<Tensor>& operands) {
    const auto found = std::ranges::find_if_not(operands, &Tensor::on_host);
    return found != operands.end() ? found->device() : nullptr;
  }

  runtime::Engine& choose_engine() const {
    const int device = options_.device.value_or(home_ ? home_->ordinal() : 0);
    if (device < 0) fail<OptionError>("device is {}, but cannot be negative", device);
    runtime::Engine& engine = engine_for(options_.target.value_or(home_ ? home_->platform() : "cpu"), device);
    if (engine.is_offline())
      fail<DeviceError>("the target '{}' names a chip with no device, so it cannot run",
                        engine.options.target);
    return engine;
  }

  /// Where the plan writes its result: in `out` if it can, or over a copy that was made of the last operand.
  Tensor result_memory(const std::vector<Tensor>& inputs, Problem& problem) {
    const Tensor& last = inputs.back();
    const bool last_is_turned = problem.operands.back().is_transposed;
    if (options_.out.defined()) {
      const bool turns = is_column_major(options_.out);
      Tensor out = turns ? transposed(options_.out) : options_.out;
      const bool is_last = out.data() == last.data() && out.shape() == last.shape() &&
                           (inputs.size() == 1 || turns == last_is_turned);
      const auto is_in_the_way = [&](const Tensor& input) {
        return runtime::may_overlap(out, input) && !(is_last && &input == &last);
      };
      if (queue_.is_usable(out) && std::ranges::none_of(inputs, is_in_the_way)) {
        problem.transposes_result = turns;
        return out;
      }
    }
    const bool is_copy = last.owner() != operands_.back().owner();
    if (is_copy && inputs.size() == 1) return last;
    return queue_.allocate(last.dtype(), shape_);
  }

  const Options& options_;
  const Function function_;
  const std::vector<Tensor> operands_;
  const Extents shape_;
  /// The device that an operand is on, if any.
  const std::shared_ptr<Device> home_;
  runtime::Engine& engine_;
  runtime::Queue queue_;
  bool waits_ = !options_.stream;
};

void check_pivots(Computation& computation, const Tensor& factor, const Tensor& info) {
  const std::vector<std::int64_t> pivots = computation.on_host(info).to_integers();
  for (std::int64_t matrix = 0; matrix < std::ssize(pivots); ++matrix) {
    const std::int64_t pivot = pivots[matrix];
    if (pivot == 0) continue;
    const std::int64_t order = factor.shape().back();
    const Tensor element = factor.strided({}, {}, matrix * order * order + (pivot - 1) * (order + 1));
    const double value = computation.on_host(element).to_doubles()[0];
    const std::string name = computation.name_of(matrix, "matrix");
    throw NotPositiveDefiniteError(
        std::isfinite(value)
            ? text("{} is not positive definite: pivot {} of {} is {:.3g}", name, pivot, order, value)
            : text("{} is not finite, or overflows: pivot {} of {} is {}", name, pivot, order, value),
        pivot, matrix);
  }
}

Tensor solve(Function function, const Tensor& a, const Tensor& b, const Options& options) {
  Computation computation(function, {a, b}, options);
  const std::vector<Tensor> outputs = computation.run();
  if (options.check) {
    const std::vector<double> largest = computation.on_host(outputs[1]).to_doubles();
    const auto found = std::ranges::find_if_not(largest, [](double x) { return std::isfinite(x); });
    if (found != largest.end()) {
      fail<InputError>("{} has no finite solution: its matrix is singular, or an operand is not finite",
                       computation.name_of(found - largest.begin(), "system"));
    }
  }
  Tensor x = computation.deliver(outputs[0], options.out);
  computation.finish({&x});
  return x;
}

}  // namespace

Tensor cholesky(const Tensor& a, const Options& options) {
  Computation computation(Function::cholesky, {a}, options);
  const std::vector<Tensor> outputs = computation.run();
  if (options.check) check_pivots(computation, outputs[0], outputs[1]);
  Tensor factor = computation.deliver(outputs[0], options.out);
  computation.finish({&factor});
  return factor;
}

Factorization cholesky_ex(const Tensor& a, const Options& options) {
  Computation computation(Function::cholesky, {a}, options);
  const std::vector<Tensor> outputs = computation.run();
  Factorization result = {computation.deliver(outputs[0], options.out), computation.deliver(outputs[1], {})};
  computation.finish({&result.factor, &result.info});
  return result;
}

Tensor cholesky_inverse(const Tensor& factor, const Options& options) {
  Computation computation(Function::cholesky_inverse, {factor}, options);
  const std::vector<Tensor> outputs = computation.run();
  if (options.check && factor.elements() > 0) {
    // Each element of the diagonal is a sum of squares, which whatever is wrong with the factor spoils.
    const std::vector<double> diagonal = computation.on_host(outputs[1]).to_doubles();
    const auto found = std::ranges::find_if_not(diagonal, [](double x) { return x > 0 && std::isfinite(x); });
    if (found != diagonal.end()) {
      fail<InputError>("{} is singular or not finite, or its inverse is out of the range of {}",
                       computation.name_of((found - diagonal.begin()) / factor.shape().back(), "factor"),
                       factor.dtype());
    }
  }
  Tensor inverse = computation.deliver(outputs[0], options.out);
  computation.finish({&inverse});
  return inverse;
}

Tensor cholesky_solve(const Tensor& b, const Tensor& factor, const Options& options) {
  return solve(Function::cholesky_solve, factor, b, options);
}

Tensor solve_triangular(const Tensor& a, const Tensor& b, const Options& options) {
  return solve(Function::solve_triangular, a, b, options);
}

}  // namespace ingot::linalg
