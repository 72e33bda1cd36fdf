#include <gtest/gtest.h>

#include <cmath>

#include "base/elements.h"
#include "base/files.h"
#include "base/process.h"
#include "ingot/ingot.h"
#include "model/onnx_writer.h"
#include "quant/encoding.h"

namespace ingot {
namespace {

constexpr std::int64_t width = 48;

Tensor waves(const Extents& shape, double phase) {
  std::vector<double> values(shape[0] * shape[1]);
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = std::sin(phase + static_cast<double>(i * i % 1009));
  return Tensor::from_doubles(DType::f32, shape, values);
}

Model projection() {
  const std::vector<DeclaredDim> shape = {{.name = "rows"}, {.size = width}};
  Model model = {.opsets = {{"", 11}}};
  model.graph.inputs = {{"x", DType::f32, shape}};
  model.graph.outputs = {{"y", DType::f32, shape}};
  model.graph.nodes = {{"project", "", "MatMul", {"x", "w"}, {"y"}}};
  model.graph.initializers["w"] = waves({width, width}, 0);
  return model;
}

Options with_samples(int count) {
  auto settings = std::make_shared<Quantization>();
  settings->next_sample = [count]() mutable -> std::optional<Inputs> {
    if (count == 0) return std::nullopt;
    return Inputs{{"x", waves({20, width}, count--)}};
  };
  return {.target = "cpu", .precision = Precision::int8, .quantization = settings};
}

std::vector<double> output_of(const Program& program) {
  return std::get<Tensor>(program.run({{"x", waves({7, width}, 0.5)}})[0].second).to_doubles();
}

TEST(Quantize, CompileCalibratesAndThenLetsGoOfTheSamples) {
  const Options options = with_samples(3);
  const Program program = compile(projection(), options);
  EXPECT_EQ(options.quantization.use_count(), 1);
  const std::vector<double> got = output_of(program);
  const std::vector<double> expected = output_of(compile(projection(), {.target = "ref"}));
  EXPECT_NE(got, expected);
  for (std::size_t i = 0; i < got.size(); ++i) EXPECT_NEAR(got[i], expected[i], 0.1);
}

TEST(Quantize, RoundsToFp8AsACastDoes) {
  for (int step = -20000; step <= 20000; ++step) {
    for (const float unit : {0x1p-12F, 0x1p-5F}) {
      const float value = static_cast<float>(step) * unit;
      ASSERT_EQ(quant::nearest_fp8(value), rounded_to(DType::f8e4m3fn, value, true)) << value;
    }
  }
}

TEST(WriteOnnx, PutsWeightsPastTheLimitInASecondFile) {
  Model model = quantize(projection(), with_samples(1)).model;
  const std::vector<std::int64_t> nibbles = {-8, 7, 3, -1, 5};
  model.graph.initializers["nibbles"] = Tensor::from_integers(DType::i4, {5}, nibbles);
  model.graph.initializers["more"] = waves({30, 30}, 1);
  const std::filesystem::path folder = std::filesystem::path(testing::TempDir()) / "ingot_write_onnx";
  write_onnx_within(model, folder / "model.onnx", 0);
  EXPECT_LT(std::filesystem::file_size(folder / "model.onnx"), width * width);
  const Model copy = read_onnx(folder / "model.onnx");
  std::filesystem::remove_all(folder);

  EXPECT_EQ(copy.opsets.at(""), 13);
  for (const auto& [name, tensor] : model.graph.initializers)
    EXPECT_EQ(copy.graph.initializers.at(name).to_doubles(), tensor.to_doubles()) << name;
  EXPECT_EQ(output_of(compile(copy, {.target = "ref"})), output_of(compile(model, {.target = "ref"})));
}

TEST(WriteOnnx, TheSecondFileIsAsPrivateAsTheFirstAndLiesBesideIt) {
  namespace fs = std::filesystem;
  const TemporaryFolder folder;
  const fs::path real = folder.path / "store/first.onnx";
  const fs::path link = folder.path / "latest.onnx";
  constexpr fs::perms owner_only = fs::perms::owner_read | fs::perms::owner_write;
  write_file(real, "old");
  fs::permissions(real, owner_only);
  fs::create_symlink(real, link);
  const Model model = projection();

  const fs::path data = folder.path / "store/first.onnx.data";
  for (const fs::path& obstacle : {data, folder.path / "first.onnx.data"}) {
    fs::create_directory(obstacle);
    EXPECT_THROW(write_onnx_within(model, link, 0), FileError);
    EXPECT_EQ(read_file(real), "old");
    fs::remove(obstacle);
  }
  write_onnx_within(model, link, 0);
  EXPECT_EQ(fs::status(data).permissions(), owner_only);
  for (const fs::path& file : {real, link})
    EXPECT_EQ(output_of(compile(file, {.target = "ref"})), output_of(compile(model, {.target = "ref"})));
}

}  // namespace
}  // namespace ingot
