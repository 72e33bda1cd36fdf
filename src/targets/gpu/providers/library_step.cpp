// What the vendor providers share. A library fuses only a bias, a residual and ReLU, takes few layouts, and
// once captured in a graph cannot follow a caller's buffer that moves. Generated loops before and after the
// call make up the difference.
#include "targets/gpu/providers/library_step.h"

#include <algorithm>
#include <numeric>

#include "targets/gpu/codegen/kernel_writer.h"

namespace ingot::gpu {
namespace {

using Kind = Instruction::Kind;

bool is_callers(const Schedule& schedule, const View& view) {
  const Buffer::Kind kind = schedule.buffers[view.buffer].kind;
  return kind == Buffer::Kind::input || kind == Buffer::Kind::output;
}

/// Takes an epilogue apart from its store back to the operator's result.
class EpilogueMatcher {
 public:
  EpilogueMatcher(const StepRequest& request, int bias_axis)
      : schedule_(request.schedule), epilogue_(request.step.fused), bias_axis_(bias_axis) {}

  std::optional<LibraryEpilogue> match() {
    const Store& store = epilogue_.stores.front();
    found_.output = store.view;
    const Instruction* value = &source(store.value);
    if (is_map(*value, Fn::max)) {
      const Instruction& a = source(value->operands[0]);
      const Instruction& b = source(value->operands[1]);
      if (!is_zero(a) && !is_zero(b)) return std::nullopt;
      found_.relu = true;
      value = is_zero(b) ? &a : &b;
    }
    if (!add_terms(*value) || results_ != 1) return std::nullopt;
    return found_;
  }

 private:
  static bool is_map(const Instruction& value, Fn fn) { return value.kind == Kind::map && value.fn == fn; }
  static bool is_zero(const Instruction& value) {
    return value.kind == Kind::literal && value.value.to_doubles()[0] == 0;
  }

  /// Looks through casts that a library, which rounds once at the end, may leave out.
  const Instruction& source(int number) const {
    const Instruction& value = epilogue_.instructions[number];
    if (value.kind != Kind::cast || value.saturate) return value;
    const DType from = epilogue_.instructions[value.operands[0]].dtype;
    const bool is_harmless = is_float(from) && is_float(value.dtype) && from != DType::f64 &&
                             value.dtype != DType::f64 &&
                             (value.dtype == DType::f32 || value.dtype == found_.output.dtype);
    return is_harmless ? source(value.operands[0]) : value;
  }

  bool add_terms(const Instruction& value) {
    if (is_map(value, Fn::add))
      return add_terms(source(value.operands[0])) && add_terms(source(value.operands[1]));
    if (value.kind == Kind::result) return ++results_ == 1;
    if (value.kind != Kind::load || value.index >= 0 || value.guard >= 0 ||
        value.dtype != found_.output.dtype)
      return false;
    const View& view = value.view;
    const Dim length = view.shape[bias_axis_];
    if (!found_.bias && distinct_elements(view) == length && view.strides[bias_axis_] == 1) {
      found_.bias = {view.buffer, view.dtype, {length}, {1}, view.offset};
      return !is_callers(schedule_, view) && alignment_of(*found_.bias) == 16;
    }
    if (found_.residual) return false;
    found_.residual = view;
    return true;
  }

  const Schedule& schedule_;
  const Fused& epilogue_;
  int bias_axis_;
  LibraryEpilogue found_;
  int results_ = 0;
};

}  // namespace

std::optional<LibraryEpilogue> as_library_epilogue(const StepRequest& request, int bias_axis) {
  if (request.step.fused.stores.size() != 1 || request.step.fused.is_paired) return std::nullopt;
  return EpilogueMatcher(request, bias_axis).match();
}

int alignment_of(const View& view) {
  std::int64_t elements = view.offset.sample();
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] != 1 && view.strides[axis] != 1)
      elements = std::gcd(elements, view.strides[axis].sample());
  }
  return static_cast<int>(std::gcd(elements * static_cast<std::int64_t>(size_of(view.dtype)), 16));
}

bool LibraryStep::is_usable(const View& view, const Accepts& accepts) const {
  return !is_callers(request_.schedule, view) && accepts(view);
}

void LibraryStep::add_loop(const Fused& loop, std::vector<Launch>& launches) {
  for (Launch& launch : loop_launches(loop, request_.schedule, request_.chip))
    launches.push_back(std::move(launch));
}

View LibraryStep::input(const View& view, const Accepts& accepts, const AxisOrder& order) {
  if (is_usable(view, accepts)) return view;
  const View staged = request_.schedule.add_scratch({view.dtype, view.shape}, order);
  add_loop(copy_loop(view, staged), before_);
  return staged;
}

View LibraryStep::output(const View& view, const Accepts& accepts, const AxisOrder& order) {
  if (is_usable(view, accepts)) return view;
  const View staged = request_.schedule.add_scratch({view.dtype, view.shape}, order);
  add_loop(copy_loop(staged, view), after_);
  return staged;
}

View LibraryStep::results(DType dtype, const AxisOrder& order) {
  const Fused& epilogue = request_.step.fused;
  const View place = request_.schedule.add_scratch({dtype, result_shape(epilogue)}, order);
  add_loop(standalone_epilogue(epilogue, place), after_);
  return place;
}

View LibraryStep::workspace(std::int64_t bytes) {
  return bytes > 0 ? request_.schedule.add_scratch({DType::u8, {bytes}}, {0}) : View();
}

std::vector<Launch> LibraryStep::finish(
    std::string name, const std::vector<View>& operands,
    std::function<void(std::span<void* const> addresses, Stream stream)> run) {
  LibraryCall call = {.name = std::move(name)};
  for (const View& operand : operands) {
    if (operand.buffer >= 0) call.buffers.push_back(operand.buffer);
  }
  call.run = [operands, run = std::move(run)](Addresses addresses, Bindings /*bindings*/, Stream stream) {
    std::vector<void*> firsts;
    for (const View& operand : operands) {
      const std::int64_t offset = operand.offset.sample() * static_cast<std::int64_t>(size_of(operand.dtype));
      firsts.push_back(operand.buffer >= 0 ? reinterpret_cast<void*>(addresses[operand.buffer] + offset)
                                           : nullptr);
    }
    run(firsts, stream);
  };
  std::vector<Launch> launches = std::move(before_);
  launches.emplace_back(std::move(call));
  launches.insert(launches.end(), after_.begin(), after_.end());
  return launches;
}

bool has_static_views(const Step& step) {
  const auto is_fixed = [](const View* view) {
    return is_static(view->shape) && is_static(view->strides) && view->offset.is_constant();
  };
  return std::ranges::all_of(reads_of(step), is_fixed) && std::ranges::all_of(writes_of(step), is_fixed);
}

bool suits_a_library(const Step& step) {
  const auto fits = [](const View* view) { return fits_32_bits(*view); };
  return std::ranges::all_of(reads_of(step), fits) && std::ranges::all_of(writes_of(step), fits);
}

}  // namespace ingot::gpu
