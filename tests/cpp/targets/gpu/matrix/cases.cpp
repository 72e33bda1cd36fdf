#include "targets/gpu/matrix/cases.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/check.h"
#include "base/parallel.h"
#include "ir/matmul.h"
#include "schedule/view.h"
#include "support/tensors.h"
#include "targets/cuda/has_hopper.h"
#include "targets/gpu/settings.h"

namespace ingot::testing {
namespace {

/// A few roundings of the narrowest type involved.
double tolerance_for(const Case& c) {
  double tolerance = 1e-13;
  for (const auto& node : c.graph->nodes()) {
    const DType type = node->types[0].dtype;
    if (type == DType::f32) tolerance = std::max(tolerance, c.precision == Precision::tf32 ? 1.5e-3 : 3e-6);
    if (type == DType::f16) tolerance = std::max(tolerance, 1e-3);
    if (type == DType::bf16) tolerance = std::max(tolerance, 8e-3);
    // Tensor cores add 8-bit floats' products with fewer bits than a float has.
    if (is_float(type) && bits_of(type) == 8) tolerance = std::max(tolerance, 5e-4);
  }
  return tolerance;
}

void check(const Recipe& recipe, std::uint64_t seed, const std::string& target, CheckSettings settings) {
  Case c(seed);
  recipe(c);
  Options options = options_for(target);
  options.precision = c.precision;
  options.kernels = {KernelFamily::portable};
  const double tolerance = tolerance_for(c);
  EXPECT_TRUE(c.expected.empty()
                  ? check_against_ref(c.graph, options, c.inputs, c.bindings, tolerance, settings)
                  : check_against(c.expected, c.graph, options, c.inputs, c.bindings, tolerance, settings))
      << "\nseed " << seed << "\n"
      << to_string(*c.graph);
}

void in_parallel(std::int64_t count, const std::function<void(std::int64_t)>& job) {
  parallel_for(count, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) job(i);
  });
}

/// A large tensor repeats its values with a long prime period, which is far quicker than drawing them all.
Tensor quick_random_tensor(DType dtype, const Extents& shape, std::uint64_t seed, double spread) {
  constexpr std::int64_t period = 250007;
  const Tensor whole = Tensor::empty(dtype, shape);
  const Tensor part = random_tensor(dtype, {std::min(period, whole.elements())}, seed, spread);
  for (std::int64_t done = 0; done < whole.bytes(); done += part.bytes()) {
    std::memcpy(whole.data_as<char>() + done, part.data(), std::min(part.bytes(), whole.bytes() - done));
  }
  return whole;
}

bool is_slow() { return std::getenv("INGOT_TEST_SLOW") != nullptr; }

std::size_t scrambled(const gpu::Candidate& candidate, std::int64_t seed) {
  return std::hash<std::string>()(text("{} {}", candidate.name, seed));
}

}  // namespace

Dim Case::size(std::int64_t sample, std::int64_t actual) {
  bindings.push_back(actual);
  return graph->symbols()->add_size(text("n{}", bindings.size()), sample);
}

Value Case::input(Tensor value, const Shape& shape) {
  inputs.push_back(std::move(value));
  return graph->add_input({inputs.back().dtype(), shape}, text("x{}", inputs.size()));
}

Value Case::input(DType dtype, const Shape& shape, double spread) {
  // Integers span a byte's whole range, so that a wrong signedness shows.
  const double reach = is_integer(dtype) ? (is_signed(dtype) ? 31 : 63) : spread;
  return input(quick_random_tensor(dtype, evaluate(shape, bindings), random_(), reach), shape);
}

Value Case::constant(DType dtype, const Shape& shape, double spread) {
  return b.constant(quick_random_tensor(dtype, samples(shape), random_(), is_integer(dtype) ? 31 : spread));
}

Value Case::laid_out(DType dtype, const Shape& shape, const std::vector<int>& order, std::int64_t margin,
                     double spread) {
  Shape stored;
  for (const int axis : order) stored.push_back(shape[axis]);
  stored.back() += 2 * margin;
  const Value whole = input(dtype, stored, spread);
  return b.transpose(b.slice(whole, whole.rank() - 1, margin, shape[order.back()]),
                     inverse_permutation(order));
}

Value Case::channels_last(DType dtype, const Shape& shape, std::int64_t margin) {
  return laid_out(dtype, shape, channels_last_order(static_cast<int>(shape.size())), margin);
}

Value Case::awkward_matrix(DType dtype, const Shape& shape) {
  const int rank = static_cast<int>(shape.size());
  std::vector<int> order = row_major_order(rank);
  if (one_in(2)) std::swap(order[rank - 1], order[rank - 2]);
  if (rank > 2 && one_in(3)) std::swap(order[0], order[rank - 2]);
  const std::int64_t step = pick({1, 1, 1, 1, 2, -1});
  const int axis = rank - static_cast<int>(between(1, 2));
  Shape whole = shape;
  whole[axis] *= std::abs(step);
  const Value stored = laid_out(dtype, whole, order, pick({0, 0, 16, 16, 4, 2, 1}));
  return b.slice(stored, axis, step < 0 ? shape[axis] - 1 : 0, shape[axis], step);
}

Value Case::along(Value like, int axis) {
  Shape shape(like.rank(), 1);
  shape[axis] = like.dim(axis);
  return input(like.dtype(), shape);
}

Value Case::random_epilogue(Value product, int column) {
  const DType type = product.dtype();
  const auto residual = [&] {
    return column == product.rank() - 1 ? input(type, product.shape())
                                        : channels_last(type, product.shape(), pick({0, 8, 1}));
  };
  if (one_in(4)) return product;
  if (is_matmul(product.node->op) && product.dim(-1).known_divisor() % 2 == 0 && one_in(3)) {
    const auto lane = [&](int which) {
      return b.slice(product, column, which, floor_div(product.dim(-1), 2), 2);
    };
    product = b.max(lane(0), b.add(lane(1), lane(1)));
  }
  Value result = b.add(product, along(product, column));
  if (one_in(2)) result = is_float(type) ? b.map(pick({Fn::silu, Fn::gelu}), result) : b.max(result, 0.0);
  if (one_in(2)) result = b.add(result, residual());
  if (one_in(4)) result = b.mul(result, along(product, 0));
  return result;
}

void Case::finish(Value result, int column) {
  graph->set_outputs({b.move_axis(result, column, -1)});
  graph->tidy();
}

bool has_real_gpu() { return !available_gpu_targets().front().starts_with("sim"); }

void check_random_cases(int quick, int slow, const Recipe& recipe) {
  const std::vector<std::string> targets = available_gpu_targets();
  in_parallel(is_slow()        ? slow
              : has_real_gpu() ? std::max(quick, slow / 4)
                               : quick,
              [&](std::int64_t seed) {
                const auto filter = [seed](const gpu::Candidate& candidate) {
                  return scrambled(candidate, seed) % 7 == 0;
                };
                check(recipe, seed, targets[seed % targets.size()], {.filter = filter});
              });
}

void check_candidates_on(const std::vector<std::string>& targets, std::string_view part,
                         const Recipe& recipe) {
  // Compiling takes the time, so threads share out the candidates.
  const bool every = has_real_gpu() || is_slow();
  const int shares = every ? 8 : 1;
  for (const std::string& target : targets) {
    std::vector<std::vector<std::string>> tried(shares);
    in_parallel(shares, [&](std::int64_t share) {
      const auto filter = [&](const gpu::Candidate& candidate) {
        return candidate.name.find(part) != std::string::npos && scrambled(candidate, 0) % shares == share;
      };
      check(recipe, 0, target, {.every_candidate = every, .filter = filter, .tried = &tried[share]});
    });
    EXPECT_TRUE(std::ranges::any_of(tried, [](const auto& names) { return !names.empty(); }))
        << "no candidate on " << target << " has \"" << part << "\" in its name";
  }
}

void check_candidates(std::string_view part, const Recipe& recipe) {
  check_candidates_on(available_gpu_targets(), part, recipe);
}

void check_tensor_core_candidates(std::string_view part, const Recipe& recipe) {
  std::vector<std::string> targets = available_gpu_targets();
  std::erase_if(targets, [](const std::string& target) {
    return target == "sim:64" || target.starts_with("sim:gfx103");
  });
  check_candidates_on(targets, part, recipe);
}

void check_hopper_candidates(std::string_view part, const Recipe& recipe) {
  Case c(0);
  recipe(c);
  const auto has_part = [&](const gpu::Candidate& candidate) {
    return candidate.name.find(part) != std::string::npos;
  };
  std::vector<std::string> tried;
  if (has_hopper()) {
    EXPECT_TRUE(check_against_ref(c.graph, options_for("cuda"), c.inputs, c.bindings, tolerance_for(c),
                                  {.every_candidate = true, .filter = has_part, .tried = &tried}));
  } else {
    const gpu::SettingsOverride choose([&](gpu::Settings& settings) {
      settings.choose = [&](const Step& /*step*/, std::span<const gpu::Candidate> candidates) {
        const auto found = std::ranges::find_if(candidates, has_part);
        if (found == candidates.end()) return 0;
        tried.push_back(found->name);
        return static_cast<int>(found - candidates.begin());
      };
    });
    Counters counters;
    EXPECT_NO_THROW(open_gpu_target(options_for("cuda:sm_90"), counters)->compile(c.graph));
  }
  EXPECT_FALSE(tried.empty()) << "no candidate has \"" << part << "\" in its name";
}

void check_best(const Recipe& recipe) {
  for (const std::string& target : available_gpu_targets()) check(recipe, 0, target, {});
}

void check_split_repeats(const Recipe& recipe) {
  Case c(0);
  recipe(c);
  const gpu::SettingsOverride take_split([](gpu::Settings& settings) {
    settings.choose = [](const Step&, std::span<const gpu::Candidate> candidates) {
      // The sum of two parts would be the same in either order.
      const auto split = std::ranges::find_if(candidates, [](const gpu::Candidate& candidate) {
        return candidate.name.find("split") != std::string::npos &&
               candidate.name.find("split-K 2") == std::string::npos;
      });
      return static_cast<int>(split - candidates.begin());
    };
  });
  Options options = options_for(available_gpu_targets().front());
  options.kernels = {KernelFamily::portable};
  Counters counters;
  const std::unique_ptr<Target> target = open_gpu_target(options, counters);
  const std::unique_ptr<Executable> executable = target->compile(c.graph);
  const auto run = [&] { return run_on_gpu(*target, *executable, *c.graph, c.inputs).front().to_doubles(); };
  const std::vector<double> first = run();
  for (int repeat = 0; repeat < 4; ++repeat) EXPECT_EQ(run(), first);
}

}  // namespace ingot::testing
