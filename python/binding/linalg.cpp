#include "ingot/linalg.h"

#include <fmt/core.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "binding.h"

namespace ingot::python {
namespace {

/// The keyword arguments of one call.
class LinalgCall {
 public:
  explicit LinalgCall(const nb::dict& keywords) : keywords_(keywords) {
    read("upper", options.upper, "True or False");
    read("left", options.left, "True or False");
    read("unitriangular", options.unit_diagonal, "True or False");
    read("check", options.check, "True or False");
    read("target", options.target, "a target's name");
    read("device", options.device, "an integer");
    read("stream", options.stream, "a driver's handle, such as a torch stream's cuda_stream");
    consumer_.stream = options.stream.value_or(0);
    if (!out().is_none()) options.out = borrow(out(), {"argument", "out", &consumer_, true});
  }

  Tensor operand(nb::handle array, std::string_view name) const {
    return borrow(array, {"argument", name, &consumer_});
  }

  /// Calls `function` without the GIL.
  template <class Function, class... Operands>
  auto run(Function function, const Operands&... operands) const {
    try {
      const Unlocked unlocked;
      return function(operands..., options);
    } catch (const linalg::NotPositiveDefiniteError& error) {
      const nb::object type = nb::module_::import_("ingot.linalg").attr("NotPositiveDefiniteError");
      PyErr_SetObject(type.ptr(), type(error.what(), error.pivot, error.matrix).ptr());
      throw nb::python_error();
    }
  }

  nb::object wrap(Tensor tensor) const { return nb::cast(Array{std::move(tensor)}); }

  /// The caller's own `out`, if there is one.
  nb::object result(Tensor tensor) const { return out().is_none() ? wrap(std::move(tensor)) : out(); }

  linalg::Options options;

 private:
  nb::object out() const { return keywords_["out"]; }

  template <class T>
  void read(const char* name, T& value, std::string_view wanted) const {
    if (keywords_.contains(name) && !nb::try_cast(keywords_[name], value))
      throw OptionError(
          fmt::format("{} is {}, but must be {}", name, nb::repr(keywords_[name]).c_str(), wanted));
  }

  const nb::dict& keywords_;
  mutable Consumer consumer_;
};

}  // namespace

void bind_linalg(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def(
      "cholesky",
      [](nb::handle a, const nb::dict& keywords) {
        const LinalgCall call(keywords);
        return call.result(call.run(linalg::cholesky, call.operand(a, "a")));
      },
      any, any);
  module.def(
      "cholesky_ex",
      [](nb::handle a, const nb::dict& keywords) {
        const LinalgCall call(keywords);
        const linalg::Factorization both = call.run(linalg::cholesky_ex, call.operand(a, "a"));
        return nb::make_tuple(call.result(both.factor), call.wrap(both.info));
      },
      any, any);
  module.def(
      "cholesky_inverse",
      [](nb::handle factor, const nb::dict& keywords) {
        const LinalgCall call(keywords);
        return call.result(call.run(linalg::cholesky_inverse, call.operand(factor, "factor")));
      },
      any, any);
  module.def(
      "cholesky_solve",
      [](nb::handle b, nb::handle factor, const nb::dict& keywords) {
        const LinalgCall call(keywords);
        return call.result(
            call.run(linalg::cholesky_solve, call.operand(b, "b"), call.operand(factor, "factor")));
      },
      any, any, any);
  module.def(
      "solve_triangular",
      [](nb::handle a, nb::handle b, const nb::dict& keywords) {
        const LinalgCall call(keywords);
        return call.result(call.run(linalg::solve_triangular, call.operand(a, "a"), call.operand(b, "b")));
      },
      any, any, any);
  module.def("release_linalg_plans", linalg::release_plans, nb::call_guard<Unlocked>());
}

}  // namespace ingot::python
