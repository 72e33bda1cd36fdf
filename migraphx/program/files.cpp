#include "program/files.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "data/text.h"
#include "ingot/files.h"
#include "ingot/saved_program.h"
#include "modules/printing.h"

namespace ingot::mgx {
namespace {

using nlohmann::json;

constexpr std::string_view description_mark = "migraphx program ";
constexpr std::string_view saved_mark = "INGOTPRG";

std::string to_hex(std::string_view bytes) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string text;
  for (const unsigned char byte : bytes) text += {digits[byte / 16], digits[byte % 16]};
  return text;
}

/// Damage is left for a saved program's checksum to find.
std::string from_hex(std::string_view text) {
  std::string bytes(text.size() / 2, '\0');
  for (std::size_t i = 0; i < bytes.size(); ++i)
    std::from_chars(&text[2 * i], &text[2 * i] + 2, reinterpret_cast<unsigned char&>(bytes[i]), 16);
  return bytes;
}

/// Names from a model need not be UTF-8, and MessagePack does not ask that.
std::string packed(const json& value) {
  std::string bytes;
  json::to_msgpack(value, bytes);
  return bytes;
}

/// The library reads MessagePack by recursion, so a first pass limits the depth.
json unpacked(const std::string& bytes) {
  struct Shallow : nlohmann::detail::json_sax_acceptor<json> {
    bool start_object(std::size_t /*size*/) { return ++depth < 16; }
    bool start_array(std::size_t /*size*/) { return ++depth < 16; }
    bool end_object() { return --depth >= 0; }
    bool end_array() { return --depth >= 0; }
    int depth = 0;
  } check;
  if (!json::sax_parse(bytes, &check, json::input_format_t::msgpack))
    fail<ModelError>("it is damaged, or is not MessagePack");
  return json::from_msgpack(bytes);
}

json encoded(const Shape& shape) {
  json ranges = json::array();
  for (const Range& axis : shape.ranges())
    ranges.push_back({{"min", axis.min}, {"max", axis.max}, {"optimals", axis.optimals}});
  return {{"type", name_of(shape.type())},
          {"lens", shape.lens()},
          {"strides", shape.strides()},
          {"dynamic_dimensions", ranges},
          {"sub_shapes", json::array()}};
}

Shape decoded_shape(const json& fields) {
  const DType type = type_named(fields.at("type").get<std::string>());
  std::vector<Range> ranges;
  for (const json& axis : fields.value("dynamic_dimensions", json()))
    ranges.emplace_back(axis.at("min"), axis.at("max"), axis.at("optimals").get<std::set<std::int64_t>>());
  if (!ranges.empty()) return Shape::ranged(type, ranges);
  return Shape(type, fields.at("lens").get<Extents>(), fields.at("strides").get<Extents>());
}

std::optional<Description> take_description(Model& model) {
  if (!model.graph.name.starts_with(description_mark)) return std::nullopt;
  const json fields = unpacked(from_hex(std::exchange(model.graph.name, "").substr(description_mark.size())));
  Description description = {.target = fields.at("target")};
  for (const json& each : fields.at("parameters"))
    description.parameters.emplace_back(each.at(0), decoded_shape(each.at(1)));
  if (fields.contains("buffer_names"))
    description.buffer_names = fields["buffer_names"].get<std::map<std::string, std::string>>();
  return description;
}

Program restored(SavedProgram saved, Gpu which, const Description* given) {
  Model model = saved.model;
  std::optional<Description> description = given != nullptr ? *given : take_description(model);
  Program program = {.precision = saved.options.precision, .keep_float = saved.options.keep_float};
  if (description && description->target.empty()) {
    program.main = Module(std::move(model), description->parameters);
    return program;
  }
  const std::string& backend = saved.options.target;
  Target target =
      description ? get_target(description->target, which) : Target{"gpu", backend, saved.options.device};
  saved.options.target = target.backend;
  saved.options.device = target.ordinal;
  if (given != nullptr) saved.model = described(model, *given);
  const Options options = saved.options;
  const ingot::Program compiled = ingot::load(std::move(saved));
  if (!description) {
    if (is_among(compiled.target(), "cpu ref")) target.name = compiled.target();
    description = Description{declared_parameters(compiled.inputs()), target.name};
  }
  program.main = Module(model, description->parameters);
  program.become(
      std::make_shared<const Executable>(compiled, std::move(model), options, target, *description));
  return program;
}

[[noreturn]] void refuse_foreign(std::string_view bytes, const std::string& subject) {
  if (bytes.starts_with("PK\3\4")) {
    fail<UnsupportedError>(
        "{} is a zip archive. If an earlier release of Ingot saved it, load it with "
        "ingot.migraphx in Python, and save it again",
        subject);
  }
  fail<UnsupportedError>(
      "{} was not saved by Ingot. An .mxr file from MIGraphX holds that library's own code: "
      "start from the ONNX file, with parse_onnx",
      subject);
}

/// The saved program in what `save_json` wrote.
std::string program_in_json(std::string_view text, const std::string& subject) {
  const auto is_wanted = [](int depth, json::parse_event_t /*event*/, const json& /*value*/) {
    return depth <= 1;
  };
  const json fields = json::parse(text, is_wanted, /*allow_exceptions=*/false);
  if (fields.is_discarded() && text.substr(0, 8).find('{') != std::string_view::npos)
    fail<ModelError>("{} is damaged: it starts as JSON, but is not", subject);
  if (!fields.is_object() || !fields.value("ingot_program", json()).is_string())
    refuse_foreign(text, subject);
  return from_hex(fields["ingot_program"].get_ref<const std::string&>());
}

SavedProgram parsed(std::string_view bytes, const std::string& subject) {
  return bytes.starts_with(saved_mark) ? parse_saved_program(bytes)
                                       : parse_saved_program(program_in_json(bytes, subject));
}

}  // namespace

Model described(Model model, const Description& description) {
  json fields = {{"target", description.target}, {"parameters", json::array()}};
  for (const auto& [name, shape] : description.parameters)
    fields["parameters"].push_back(json::array({name, encoded(shape)}));
  if (description.buffer_names) fields["buffer_names"] = *description.buffer_names;
  model.graph.name = std::string(description_mark) + to_hex(packed(fields));
  return model;
}

void save(const Program& program, const std::filesystem::path& file) {
  if (program.executable) return program.executable->program.save(file);
  write_file(file, save_bytes(program));
}

std::string save_bytes(const Program& program) {
  if (program.executable) return program.executable->program.serialize();
  return serialize({described(to_model(program.main), {program.main.parameters()}),
                    {.precision = program.precision, .keep_float = program.keep_float}});
}

std::string save_json(const Program& program) {
  std::map<const Instruction*, std::size_t> numbers;
  json listed = json::array();
  for (const InstructionRef& each : program.main.instructions()) {
    json fields = {{"name", each->op.name},
                   {"operator", to_text(each->op)},
                   {"inputs", json::array()},
                   {"shapes", json::array()}};
    for (const InstructionRef& operand : each->inputs) fields["inputs"].push_back(numbers[operand.get()]);
    for (const Shape& shape : each->shapes) fields["shapes"].push_back(encoded(shape));
    numbers[each.get()] = listed.size();
    listed.push_back(std::move(fields));
  }
  const nlohmann::ordered_json all = {{"instructions", listed},
                                      {"ingot_program", to_hex(save_bytes(program))}};
  return all.dump(-1, ' ', false, json::error_handler_t::replace) + "\n";
}

Program load(const std::filesystem::path& file, Gpu which) {
  if (is_saved_program(file)) return restored(read_saved_program(file), which, nullptr);
  const Tensor bytes = map_file(file);
  return restored(
      parsed({bytes.data_as<char>(), static_cast<std::size_t>(bytes.bytes())}, "'" + file.string() + "'"),
      which, nullptr);
}

Program load_bytes(std::string_view bytes, Gpu which, const Description* description) {
  return restored(parsed(bytes, "the buffer"), which, description);
}

// The bytes are a list of pieces, since MessagePack limits the length of one.

void save_argument(const Tensor& tensor, const std::filesystem::path& file) {
  constexpr std::int64_t piece = 1 << 30;
  const Shape own = shape_of(tensor);
  const Shape shape = own.is_packed() ? own : Shape(own.type(), own.lens());
  const Tensor span = (own.is_packed() ? tensor.strided({own.span()}, {1}) : tensor).to_host().dense();
  const auto* bytes = span.data_as<std::uint8_t>();
  json pieces = json::array();
  for (std::int64_t first = 0; first == 0 || first < span.bytes(); first += piece)
    pieces.push_back(json::binary(std::vector(bytes + first, bytes + std::min(first + piece, span.bytes()))));
  write_file(file, packed({{"shape", encoded(shape)}, {"data", std::move(pieces)}}));
}

Tensor load_argument(const std::filesystem::path& file) try {
  const json fields = unpacked(read_file(file));
  const Shape shape = decoded_shape(fields.at("shape"));
  const json& data = fields.at("data");
  std::vector<const json::binary_t*> pieces;
  std::int64_t size = 0;
  // Iterating over a lone piece gives that piece.
  for (const json& piece : data) size += std::ssize(*pieces.emplace_back(&piece.get_binary()));
  if (size != shape.bytes()) fail<InputError>("it has {} bytes for the shape {}", size, to_text(shape));
  const Tensor tensor = zero_argument(shape);
  auto* next = tensor.data_as<std::uint8_t>();
  for (const json::binary_t* piece : pieces) next = std::ranges::copy(*piece, next).out;
  return tensor;
} catch (const FileError&) {
  throw;
} catch (const std::exception& error) {
  fail<FileError>("cannot read '{}' as a saved argument: {}", file.string(), error.what());
}

}  // namespace ingot::mgx
