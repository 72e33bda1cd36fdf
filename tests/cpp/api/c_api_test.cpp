#include <gtest/gtest.h>

#include "base/process.h"
#include "ingot/ingot_c.h"
#include "ingot/quantize.h"

namespace ingot {
namespace {

using ProgramHandle = std::unique_ptr<ingot_program, void (*)(ingot_program*)>;

/// "KIND: text", or nothing after a success.
std::string outcome(ingot_error* error) {
  const std::string words =
      error == nullptr ? "" : std::to_string(ingot_error_kind_of(error)) + ": " + ingot_error_text(error);
  ingot_error_free(error);
  return words;
}

class CApi : public testing::Test {
 protected:
  /// y = -x, and `parts` is the rows of x.
  CApi() {
    const std::vector<DeclaredDim> shape = {{{}, "n"}, {2}};
    write_onnx({{"g",
                 {{"x", DType::f32, shape}},
                 {{"y", DType::f32, shape}, {"parts", DType::f32, {}, true}},
                 {{"", "", "Neg", {"x"}, {"y"}}, {"", "", "SplitToSequence", {"x"}, {"parts"}}}},
                {{"", 17}}},
               file);
  }

  ProgramHandle compiled(std::vector<ingot_option> options) const {
    options.push_back({"target", "cpu"});
    ingot_program* program = nullptr;
    EXPECT_EQ(outcome(ingot_compile(file.c_str(), options.data(), options.size(), &program)), "");
    return {program, ingot_program_free};
  }

  const TemporaryFolder folder;
  const std::filesystem::path file = folder.path / "model.onnx";
  std::vector<float> values = {1, 2, 3, 4};
  const Extents sizes = {2, 2};
  const ingot_tensor x = {"x", INGOT_FLOAT32, 2, sizes.data(), values.data()};
};

TEST_F(CApi, DescribesInputsAsTheOptionsLeaveThem) {
  std::size_t count = 0;
  const auto free = compiled({});
  const ingot_tensor* input = ingot_program_inputs(free.get(), &count);
  EXPECT_EQ(count, 1);
  EXPECT_STREQ(input->name, "x");
  EXPECT_EQ(Extents(input->shape, input->shape + input->rank), (Extents{-1, 2}));
  const auto fixed = compiled({{"shapes", " n = 7 "}, {"io_types", "x=float16"}});
  input = ingot_program_inputs(fixed.get(), &count);
  EXPECT_EQ(input->shape[0], 7);
  EXPECT_EQ(input->dtype, INGOT_FLOAT16);
}

TEST_F(CApi, OutputsOutliveASavedAndLoadedProgram) {
  const std::filesystem::path saved = folder.path / "saved";
  ASSERT_EQ(outcome(ingot_save(compiled({}).get(), saved.c_str())), "");
  ingot_program* program = nullptr;
  ASSERT_EQ(outcome(ingot_load(saved.c_str(), nullptr, 0, &program)), "");
  ingot_outputs* outputs = nullptr;
  ASSERT_EQ(outcome(ingot_run(program, &x, 1, &outputs)), "");
  ingot_program_free(program);
  std::size_t count = 0;
  const ingot_tensor* tensors = ingot_outputs_tensors(outputs, &count);
  ASSERT_EQ(count, 3);
  EXPECT_EQ(static_cast<float*>(tensors[0].data)[3], -4);
  EXPECT_STREQ(tensors[2].name, "parts");
  EXPECT_EQ(static_cast<float*>(tensors[2].data)[0], 3);
  ingot_outputs_free(outputs);
}

TEST_F(CApi, UpdatesWeightsFromMemoryThatItDoesNotKeep) {
  const std::vector<DeclaredDim> shape = {{2}, {2}};
  write_onnx({{"g",
               {{"x", DType::f32, shape}},
               {{"y", DType::f32, shape}},
               {{"", "", "Add", {"x", "w"}, {"y"}}},
               {{"w", Tensor::zeros(DType::f32, sizes)}}},
              {{"", 17}}},
             file);
  const auto program = compiled({});
  std::vector<float> numbers = {10, 20, 30, 40};
  const ingot_tensor w = {"w", INGOT_FLOAT32, 2, sizes.data(), numbers.data()};
  EXPECT_EQ(outcome(ingot_update_weights(program.get(), std::vector{w, w}.data(), 2)),
            "5: 'w' is given twice");
  ASSERT_EQ(outcome(ingot_update_weights(program.get(), &w, 1)), "");
  const ingot_tensor y = {"y", INGOT_FLOAT32, 2, sizes.data(), numbers.data()};
  for (int run = 0; run < 2; ++run) {
    ASSERT_EQ(outcome(ingot_run_into(program.get(), &x, 1, &y, 1, nullptr)), "");
    EXPECT_EQ(numbers, (std::vector<float>{11, 22, 33, 44}));
  }
}

TEST_F(CApi, WritesIntoABuffer) {
  std::vector<float> results(4);
  const ingot_tensor y = {"y", INGOT_FLOAT32, 2, sizes.data(), results.data()};
  EXPECT_EQ(outcome(ingot_run_into(compiled({}).get(), &x, 1, &y, 1, nullptr)), "");
  EXPECT_EQ(results, (std::vector<float>{-1, -2, -3, -4}));
}

TEST_F(CApi, ASeedIsDecimalAndMakesProgramsAgree) {
  write_onnx({{"g", {{"x", DType::f32}}, {{"y"}}, {{"", "", "RandomUniformLike", {"x"}, {"y"}}}}, {{"", 17}}},
             file);
  const auto draws = [&](const char* seed) {
    std::vector<float> results(4);
    const ingot_tensor y = {"y", INGOT_FLOAT32, 2, sizes.data(), results.data()};
    EXPECT_EQ(outcome(ingot_run_into(compiled({{"seed", seed}}).get(), &x, 1, &y, 1, nullptr)), "");
    return results;
  };
  EXPECT_EQ(draws("010"), draws("10"));
  EXPECT_NE(draws("010"), draws("8"));
}

TEST_F(CApi, ErrorsHaveAKindAndAText) {
  ingot_program* none = nullptr;
  const ingot_option odd = {"threads", "many"};
  EXPECT_TRUE(outcome(ingot_compile(file.c_str(), &odd, 1, &none)).starts_with("4: threads has 'many'"));
  EXPECT_TRUE(outcome(ingot_compile("absent", nullptr, 0, &none)).starts_with("1: cannot open 'absent'"));
  EXPECT_TRUE(outcome(ingot_load(file.c_str(), nullptr, 0, &none)).ends_with("is not a saved Ingot program"));
  EXPECT_EQ(outcome(ingot_compile(nullptr, nullptr, 0, &none)), "5: onnx_file is NULL");
  EXPECT_EQ(none, nullptr);

  const auto program = compiled({});
  const auto running = [&](const std::vector<ingot_tensor>& inputs) {
    return outcome(ingot_run_into(program.get(), inputs.data(), inputs.size(), nullptr, 0, nullptr));
  };
  EXPECT_EQ(running({x, x}), "5: 'x' is given twice");
  EXPECT_EQ(running({{"x", INGOT_FLOAT32, 2, sizes.data()}}), "5: the data of 'x' is NULL");
  EXPECT_EQ(running({{"x", INGOT_FLOAT32, -1}}), "5: 'x' has the rank -1");
  EXPECT_TRUE(running({{"x", 8}}).starts_with("5: 'x' has the type 8"));
  EXPECT_TRUE(running({{"x", INGOT_FLOAT32, 2, sizes.data(), values.data(), 1}}).ends_with("runs on cpu"));
}

class CApiWithState : public CApi {
 protected:
  /// Adds an entry of a table to its state, and returns the sum negated.
  CApiWithState() {
    const std::vector<DeclaredDim> one = {{1}};
    const std::vector<double> table = {1, 10, 100};
    write_onnx({{"g",
                 {{"entry", DType::i64, one}, {"sum", DType::f32, one}},
                 {{"y", DType::f32, one}, {"new_sum", DType::f32, one}},
                 {{"", "", "Gather", {"table", "entry"}, {"amount"}},
                  {"", "", "Add", {"sum", "amount"}, {"new_sum"}},
                  {"", "", "Neg", {"new_sum"}, {"y"}}},
                 {{"table", Tensor::from_doubles(DType::f32, {3}, table)}}},
                {{"", 17}}},
               file);
    program = compiled({{"state", "sum=new_sum"}});
  }

  /// Frees the outputs, of which there must be one, with this name.
  static float only_number(ingot_outputs* outputs, const char* name) {
    std::size_t count = 0;
    const ingot_tensor* tensors = ingot_outputs_tensors(outputs, &count);
    EXPECT_EQ(count, 1);
    EXPECT_STREQ(tensors->name, name);
    const float number = *static_cast<float*>(tensors->data);
    ingot_outputs_free(outputs);
    return number;
  }

  float step(ingot_state* state) const {
    ingot_outputs* outputs = nullptr;
    EXPECT_EQ(outcome(ingot_run_with_state(program.get(), state, &input, 1, nullptr, 0, nullptr, &outputs)),
              "");
    return only_number(outputs, "y");
  }

  ProgramHandle program = {nullptr, ingot_program_free};
  const std::int64_t length = 1;
  std::int64_t entry = 1;
  const ingot_tensor input = {"entry", INGOT_INT64, 1, &length, &entry};
};

TEST_F(CApiWithState, StatesAreApartAndCanBeReadAndReset) {
  float first = 5;
  const ingot_tensor sum = {"sum", INGOT_FLOAT32, 1, &length, &first};
  ingot_state* state = nullptr;
  ASSERT_EQ(outcome(ingot_new_state(program.get(), &sum, 1, &state)), "");
  first = 0;
  EXPECT_EQ(step(state), -15);
  EXPECT_EQ(step(nullptr), -10);
  EXPECT_EQ(step(state), -25);
  EXPECT_EQ(outcome(ingot_program_reset(program.get())), "");
  EXPECT_EQ(step(nullptr), -10);
  EXPECT_EQ(step(state), -35);
  EXPECT_EQ(outcome(ingot_state_reset(state)), "");
  EXPECT_EQ(step(state), -15);

  program.reset();
  ingot_outputs* left = nullptr;
  ASSERT_EQ(outcome(ingot_state_values(state, &left)), "");
  ingot_state_free(state);
  EXPECT_EQ(only_number(left, "sum"), 15);
}

TEST_F(CApiWithState, ARequestReadsItsInputsAtEachSubmitAndOwnsItsFaults) {
  ingot_state* state = nullptr;
  ingot_request* request = nullptr;
  ASSERT_EQ(outcome(ingot_new_state(program.get(), nullptr, 0, &state)), "");
  ASSERT_EQ(outcome(ingot_prepare(program.get(), state, &input, 1, nullptr, 0, &request)), "");
  ingot_state_free(state);
  program.reset();
  const auto submit = [&](std::int64_t chosen) {
    entry = chosen;
    ingot_event* event = nullptr;
    EXPECT_EQ(outcome(ingot_submit(request, 0, &event)), "");
    const std::string fault = outcome(ingot_event_wait(event));
    int is_done = 0;
    EXPECT_EQ(outcome(ingot_event_done(event, &is_done)), "");
    EXPECT_EQ(is_done, 1);
    ingot_event_free(event);
    return fault;
  };
  EXPECT_EQ(submit(0), "");
  EXPECT_TRUE(submit(3).starts_with("5: "));
  EXPECT_EQ(submit(2), "");
  EXPECT_EQ(outcome(ingot_submit(request, 0, nullptr)), "");
  ingot_outputs* outputs = nullptr;
  ASSERT_EQ(outcome(ingot_request_outputs(request, &outputs)), "");
  ingot_request_free(request);
  EXPECT_EQ(only_number(outputs, "y"), -201);
}

TEST_F(CApiWithState, ARequestWritesIntoABuffer) {
  float result = 0;
  const ingot_tensor y = {"y", INGOT_FLOAT32, 1, &length, &result};
  ingot_request* request = nullptr;
  ASSERT_EQ(outcome(ingot_prepare(program.get(), nullptr, &input, 1, &y, 1, &request)), "");
  EXPECT_EQ(outcome(ingot_submit(request, 0, nullptr)), "");
  EXPECT_EQ(result, -10);
  EXPECT_EQ(step(nullptr), -20);
  ingot_request_free(request);
}

TEST_F(CApiWithState, MisuseIsAnError) {
  ingot_state* state = nullptr;
  EXPECT_EQ(outcome(ingot_new_state(program.get(), &input, 1, &state)),
            "5: a first value is given for 'entry', but the state is 'sum'");
  EXPECT_EQ(state, nullptr);
  ASSERT_EQ(outcome(ingot_new_state(compiled({{"state", "sum=new_sum"}}).get(), nullptr, 0, &state)), "");
  ingot_request* request = nullptr;
  EXPECT_EQ(outcome(ingot_prepare(program.get(), state, &input, 1, nullptr, 0, &request)),
            "5: the state was made by another program");
  EXPECT_EQ(outcome(ingot_state_values(state, nullptr)), "5: values is NULL");
  ingot_state_free(state);
  EXPECT_EQ(outcome(ingot_state_reset(nullptr)), "5: state is NULL");
  EXPECT_EQ(outcome(ingot_submit(nullptr, 0, nullptr)), "5: request is NULL");
  EXPECT_EQ(outcome(ingot_event_wait(nullptr)), "5: event is NULL");
  EXPECT_EQ(outcome(ingot_run(program.get(), &input, 1, nullptr)), "5: outputs is NULL");
  ingot_request_free(nullptr);
  ingot_event_free(nullptr);
}

}  // namespace
}  // namespace ingot
