#include "targets/cpu/case.h"

#include <omp.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "base/check.h"
#include "ref/evaluate.h"
#include "schedule/schedule.h"
#include "support/tensors.h"
#include "targets/cpu/cpu_target.h"
#include "targets/cpu/simd/routines.h"

namespace ingot::testing {
namespace {

Tensor fenced(DType dtype, const Extents& shape) {
  const std::int64_t bytes = product(to_shape(shape)).sample() * static_cast<std::int64_t>(size_of(dtype));
  const std::int64_t page = sysconf(_SC_PAGESIZE);
  const std::int64_t usable = round_up(bytes, page);
  auto* pages = static_cast<char*>(
      mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(pages + usable, page, PROT_NONE);
  std::memset(pages, 0xff, usable);
  return {dtype, shape, {}, pages + usable - bytes, {pages, [=](void* mapping) {
                                                       munmap(mapping, usable + page);
                                                     }}};
}

std::vector<Tensor> fenced_outputs(const Graph& graph, Bindings bindings) {
  std::vector<Tensor> outputs;
  for (const Value& output : graph.outputs())
    outputs.push_back(fenced(output.dtype(), evaluate(output.shape(), bindings)));
  return outputs;
}

}  // namespace

std::vector<Tensor> run_fenced(Executable& executable, const Graph& graph, const std::vector<Tensor>& inputs,
                               Bindings bindings) {
  std::vector<Tensor> copies;
  for (const Tensor& input : inputs) copy(input, copies.emplace_back(fenced(input.dtype(), input.shape())));
  std::vector<Tensor> outputs = fenced_outputs(graph, bindings);
  executable.run({copies, outputs, bindings});
  return outputs;
}

::testing::AssertionResult agrees_on_cpu(const std::shared_ptr<const Graph>& graph,
                                         const std::vector<Tensor>& inputs, Bindings bindings,
                                         double tolerance, const Options& options) {
  omp_set_num_threads(1);
  const std::vector<Tensor> expected = ref::evaluate(*graph, inputs, bindings);
  for (const cpu::Routines* routines : cpu::usable_routines()) {
    Counters counters;
    const auto run_on = [&](int threads) {
      omp_set_num_threads(threads);
      auto outputs = run_fenced(*cpu::make_target(options, counters, *routines)->compile(graph), *graph,
                                inputs, bindings);
      omp_set_num_threads(1);
      return outputs;
    };
    const auto failure = [&](const std::string& message) {
      return ::testing::AssertionFailure()
             << text("with {}, {}\n{}", routines->name, message, make_schedule(*graph));
    };
    const std::vector<Tensor> alone = run_on(1);
    const std::vector<Tensor> together = routines == cpu::usable_routines().front() ? run_on(3) : alone;
    for (const Guard& guard : graph->symbols()->guards()) {
      if (!guard.holds(bindings)) return failure(text("the sizes fail the guard {}", guard));
    }
    for (std::size_t i = 0; i < expected.size(); ++i) {
      const double error = relative_error(alone[i], expected[i]);
      if (is_float(expected[i].dtype()) ? !(error <= tolerance)
                                        : alone[i].to_integers() != expected[i].to_integers()) {
        return failure(text("output {}, {}, has error {}", i, expected[i], error));
      }
      const bool is_own = options.kernels != std::vector{KernelFamily::vendor};
      if (is_own && std::memcmp(alone[i].data(), together[i].data(), alone[i].bytes()) != 0) {
        return failure(text("output {} depends on the number of threads", i));
      }
    }
  }
  return ::testing::AssertionSuccess();
}

double tolerance_for(DType dtype) {
  return dtype == DType::f64    ? 1e-14
         : dtype == DType::f32  ? 1e-6
         : dtype == DType::f16  ? 1e-3
         : dtype == DType::bf16 ? 8e-3
                                : 0;
}

Dim Case::size(std::int64_t value) {
  bindings.push_back(value);
  return graph->symbols()->add_size(text("n{}", bindings.size()), value + 5);
}

Value Case::input(DType dtype, const Shape& shape, double spread) {
  inputs.push_back(random_tensor(dtype, evaluate(shape, bindings), ++seed, spread));
  return graph->add_input({dtype, shape}, "x");
}

Value Case::input(Tensor value) {
  inputs.push_back(std::move(value));
  return graph->add_input({inputs.back().dtype(), to_shape(inputs.back().shape())}, "x");
}

Value Case::weights(DType dtype, const Extents& shape, double spread) {
  return b.constant(random_tensor(dtype, shape, ++seed, spread));
}

::testing::AssertionResult Case::agrees(std::vector<Value> outputs, std::optional<double> tolerance) {
  const double allowed = tolerance.value_or(tolerance_for(outputs[0].dtype()));
  graph->set_outputs(std::move(outputs));
  graph->tidy();
  return agrees_on_cpu(graph, inputs, bindings, allowed, options);
}

std::vector<Tensor> Case::run(std::vector<Value> outputs) {
  graph->set_outputs(std::move(outputs));
  graph->tidy();
  Counters counters;
  return run_fenced(*make_cpu_target(options, counters)->compile(graph), *graph, inputs, bindings);
}

std::string Case::kernels(std::vector<Value> outputs) {
  graph->set_outputs(std::move(outputs));
  graph->tidy();
  Counters counters;
  const auto target = make_cpu_target(options, counters);
  std::string names;
  for (const StepProfile& step :
       target->compile(graph)->profile({inputs, fenced_outputs(*graph, bindings), bindings})) {
    names += step.kernel + "\n";
  }
  return names;
}

}  // namespace ingot::testing
