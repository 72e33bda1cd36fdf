// MIGraphX's C++ API, as an application uses it. The folder holds layer.onnx, which is y = relu(x @ w) for
// any number of rows, with the arguments x.arg and y.arg from NumPy. INGOT_MIGRAPHX_GPU says what "gpu" is.
#include <gtest/gtest.h>
#include <migraphx/version.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <migraphx/migraphx.hpp>
#include <string>
#include <thread>
#include <vector>

struct ihipStream_t;

namespace {

namespace mx = migraphx;
using Floats = std::vector<float>;
using Sizes = std::vector<size_t>;
constexpr migraphx_shape_datatype_t f32 = migraphx_shape_float_type;

static_assert(MIGRAPHX_VERSION_MAJOR == 2 && f32 == 4 && migraphx_shape_bf16_type == 17,
              "MIGraphX's own numbers");

template <class Work>
testing::AssertionResult fails_with(const std::string& words, Work work) {
  try {
    work();
  } catch (const std::runtime_error& error) {
    if (std::string(error.what()).find(words) != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

mx::argument x() { return mx::argument::load_argument("x.arg"); }

/// Against NumPy's result, over its largest element.
float error_of(const mx::argument& y) {
  const Floats expected = mx::argument::load_argument("y.arg").as_vector<float>();
  const Floats got = y.as_vector<float>();
  float error = got.size() == expected.size() ? 0 : INFINITY;
  for (size_t i = 0; i < std::min(got.size(), expected.size()); ++i)
    error = std::max(error, std::abs(got[i] - expected[i]));
  return error / *std::max_element(expected.begin(), expected.end());
}

mx::program layer() {
  mx::onnx_options options;
  options.set_input_parameter_shape("x", x().get_shape().lengths());
  return mx::parse_onnx("layer.onnx", options);
}

mx::program compiled(mx::program program, bool offload_copy = true) {
  mx::compile_options options;
  options.set_offload_copy(offload_copy);
  options.set_compile_mode(migraphx_compile_mode_eager);
  program.compile(mx::target("gpu"), options);
  return program;
}

/// A program that returns its parameter leaves it on the host with offload_copy, and otherwise on the device.
mx::argument moved(const mx::argument& value, bool to_host) {
  mx::program program;
  mx::module main = program.get_main_module();
  main.add_return({main.add_parameter("value", value.get_shape())});
  return compiled(program, to_host).eval({{"value", value}})[0];
}

TEST(Shapes, DescribeTheirLayout) {
  const mx::shape columns(migraphx_shape_half_type, {2, 3}, {1, 2});
  EXPECT_EQ(columns.bytes(), 12U);
  EXPECT_EQ(columns.index(1), 2U);
  EXPECT_FALSE(columns.standard());
  EXPECT_TRUE(columns != mx::shape(migraphx_shape_half_type, {2, 3}));
  EXPECT_EQ(mx::shape(f32).strides(), Sizes{0});
  const mx::shape ranged(
      f32, mx::dynamic_dimensions(mx::dynamic_dimension(1, 8, {4}), mx::dynamic_dimension(3, 3)));
  EXPECT_TRUE(ranged.dynamic() && ranged.dyn_dims()[1].is_fixed() &&
              ranged.dyn_dims()[0] != mx::dynamic_dimension(1, 8));
  EXPECT_EQ(ranged.lengths(), (Sizes{8, 3}));
  EXPECT_TRUE(fails_with("too large", [] { return mx::shape(f32, {size_t{1} << 40, size_t{1} << 40}); }));
  EXPECT_TRUE(fails_with("strides are", [] { return mx::shape(f32, {2, 3}, {1}); }));
}

TEST(Arguments, KeepTheirStridesAndOutliveTheirList) {
  Floats values = {1, 2, 3, 4, 5, 6};
  const mx::argument columns(mx::shape(f32, {2, 3}, {1, 2}), values.data());
  EXPECT_EQ(columns.as_vector<float>(), (Floats{1, 3, 5, 2, 4, 6}));
  mx::argument::save_argument(columns, "columns.arg");
  EXPECT_TRUE(mx::argument::load_argument("columns.arg") == columns);
  const mx::argument result = compiled(layer()).eval({{"x", x()}}).front();
  EXPECT_LT(error_of(result), 1e-5);
}

TEST(Running, SizesStayFreeOrTakeARange) {
  EXPECT_LT(error_of(compiled(mx::parse_onnx("layer.onnx")).eval({{"x", x()}})[0]), 1e-5);
  mx::onnx_options options;
  options.set_default_dyn_dim_value(mx::dynamic_dimension(2, 64));
  const mx::program program = compiled(mx::parse_onnx("layer.onnx", options));
  EXPECT_TRUE(program.get_output_shapes()[0].dyn_dims()[0] == mx::dynamic_dimension(2, 64));
  EXPECT_LT(error_of(program.eval({{"x", x()}})[0]), 1e-5);
}

/// The calls of ONNX Runtime's provider, in its order: raw device addresses, a cache file and a stream.
TEST(Running, AsOnnxRuntimesProviderDoes) {
  const std::vector<std::string> known = mx::get_onnx_operators();
  EXPECT_EQ(std::count(known.begin(), known.end(), "QLinearSigmoid"), 1);
  std::ifstream file("layer.onnx", std::ios::binary);
  mx::onnx_options options;
  options.set_input_parameter_shape("x", x().get_shape().lengths());
  options.set_input_parameter_shape("absent", {1});
  options.set_external_data_path(".");
  const mx::program parsed =
      mx::parse_onnx_buffer(std::string(std::istreambuf_iterator<char>(file), {}), options);
  mx::quantize_fp16(parsed);
  mx::compile_options settings;
  settings.set_fast_math(false);
  settings.set_exhaustive_tune_flag(false);
  settings.set_compile_mode(migraphx_compile_mode_eager);
  settings.set_advance_backend_option("mlss_use_specific_ops", std::vector<std::string>{"conv"});
  parsed.compile(mx::target("gpu"), settings);
  mx::file_options format;
  format.set_file_format("msgpack");
  mx::save(parsed, "cache.mxr", format);

  const mx::program program = mx::load("cache.mxr");
  const mx::program_parameter_shapes shapes = program.get_parameter_shapes();
  ASSERT_EQ(shapes.size(), 2U);
  EXPECT_STREQ(shapes.names()[1], "main:#output_0");
  const mx::argument input = moved(x(), false);
  const mx::argument buffer = moved(mx::argument(program.get_output_shapes()[0]), false);
  mx::program_parameters parameters;
  parameters.add("x", mx::argument(shapes["x"], input.data()));
  parameters.add("main:#output_0", mx::argument(shapes["main:#output_0"], buffer.data()));
  const bool has_streams = std::string(std::getenv("INGOT_MIGRAPHX_GPU")) != "cpu";
  const mx::context context = program.experimental_get_context();
  const mx::arguments results =
      program.run_async(parameters, has_streams ? context.get_queue<ihipStream_t*>() : nullptr);
  context.finish();
  EXPECT_EQ(results[0].data(), buffer.data());
  EXPECT_LT(error_of(moved(buffer, true)), 3e-3);
  EXPECT_LT(error_of(moved(program.eval(parameters)[0], true)), 3e-3);
  EXPECT_TRUE(fails_with("Parameter not found: main:#output_0", [&] { program.eval({{"x", input}}); }));
}

TEST(Running, FromManyThreads) {
  const mx::program program = compiled(layer());
  Floats errors(4, INFINITY);
  std::vector<std::thread> threads;
  for (float& error : errors) threads.emplace_back([&] { error = error_of(program.eval({{"x", x()}})[0]); });
  for (std::thread& thread : threads) thread.join();
  EXPECT_LT(*std::max_element(errors.begin(), errors.end()), 1e-5);
}

TEST(Quantizing, TakesSamplesOrATableOfRanges) {
  const auto error_after = [](const mx::program_parameters& sample) {
    const mx::program program = layer();
    mx::quantize_int8_options options;
    options.add_calibration_data(sample);
    options.add_op_name("dot");
    mx::quantize_int8(program, mx::target("gpu"), options);
    return error_of(compiled(program).eval({{"x", x()}})[0]);
  };
  float largest = 4;
  for (const float error :
       {error_after({{"x", x()}}), error_after({{"x", mx::argument(mx::shape(f32), &largest)}})}) {
    EXPECT_GT(error, 1e-4);
    EXPECT_LT(error, 0.05);
  }
  EXPECT_TRUE(fails_with("sample 0", [&] { error_after({{"X", x()}}); }));

  const mx::program untouched = layer();
  mx::quantize_fp8(untouched, mx::target("gpu"), mx::quantize_fp8_options());
  EXPECT_TRUE(untouched == layer());
}

TEST(Building, BranchesAndTraces) {
  const mx::shape pair(f32, {2});
  Floats values = {3, -4};
  mx::program program;
  mx::module main = program.get_main_module();
  const mx::instruction flag = main.add_parameter("flag", mx::shape(migraphx_shape_bool_type));
  const mx::instruction leaky = main.add_instruction(mx::operation("leaky_relu", "{alpha: %g}", 0.5),
                                                     {main.add_literal(pair, values.data())});
  mx::module then = program.create_module("then");
  mx::module otherwise = program.create_module("else");
  then.add_return({leaky});
  otherwise.add_return({otherwise.add_instruction(mx::operation("neg"), {leaky})});
  const mx::instruction chosen = main.add_instruction(mx::operation("if"), {flag}, {then, otherwise});
  main.add_return({main.add_instruction(mx::operation("get_tuple_elem", "{index: 0}"), {chosen})});
  EXPECT_TRUE(fails_with("dot of", [&] { main.add_instruction(mx::operation("dot"), {flag, leaky}); }));
  EXPECT_TRUE(fails_with("as JSON", [] { return mx::operation("concat", "{axis: "); }));

  mx::program copy;
  program.assign_to_handle(copy.get_handle_ptr());
  compiled(copy);
  EXPECT_TRUE(copy != program);
  bool is_set = false;
  std::vector<mx::trace_info> traced;
  const mx::arguments results =
      copy.run_trace({{"flag", mx::argument(mx::shape(migraphx_shape_bool_type), &is_set)}},
                     [&](const mx::trace_info& info) { traced.push_back(info); });
  EXPECT_EQ(results[0].as_vector<float>(), (Floats{-3, 2}));
  ASSERT_EQ(traced.size(), 2U);
  EXPECT_EQ(traced[0].get_index(), 2U);
  EXPECT_EQ(traced[0].get_name(), "leaky_relu[alpha=0.5]");
  EXPECT_EQ(traced[0].get_result().as_vector<float>(), (Floats{3, -2}));
}

TEST(Tracing, FromManyThreads) {
  const mx::program program = compiled(layer());
  std::vector<int> counts(4);
  std::vector<std::thread> threads;
  threads.reserve(counts.size());
  for (int& count : counts)
    threads.emplace_back([&] { program.run_trace({{"x", x()}}, [&](const mx::trace_info&) { ++count; }); });
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(counts, std::vector<int>(4, 2));
}

TEST(Files, HoldAProgramThatIsNotCompiled) {
  for (const char* name : {"msgpack", "json"}) {
    mx::file_options format;
    format.set_file_format(name);
    mx::save(layer(), "layer.mxr", format);
    EXPECT_TRUE(mx::load("layer.mxr", format) == layer());
  }
}

struct Doubling final : mx::experimental_custom_op_base {
  std::string name() const override { return "doubling"; }
  mx::shape compute_shape(mx::shapes operands) const override { return operands.back(); }
  mx::argument compute(mx::context /*place*/, mx::shape /*result*/, mx::arguments operands) const override {
    return operands.back();
  }
  bool runs_on_offload_target() const override { return false; }
};

TEST(Refusals, SayWhatToDo) {
  std::ofstream("theirs.mxr") << "\x84\xa7version\x08";
  EXPECT_TRUE(fails_with("start from the ONNX file", [] { mx::load("theirs.mxr"); }));
  EXPECT_TRUE(fails_with("convert it to ONNX", [] { mx::parse_tf("graph.pb"); }));
  EXPECT_TRUE(fails_with("absent.onnx", [] { mx::parse_onnx("absent.onnx"); }));
  EXPECT_TRUE(fails_with("must be compiled", [] { layer().eval({{"x", x()}}); }));
  EXPECT_TRUE(fails_with("null buffer",
                         [] { compiled(layer()).eval({{"x", mx::argument(x().get_shape(), nullptr)}}); }));
  EXPECT_TRUE(fails_with("is null", [] { mx::shape().elements(); }));
  Doubling op;
  EXPECT_TRUE(fails_with("no custom operators", [&] { mx::register_experimental_custom_op(op); }));
}

}  // namespace
