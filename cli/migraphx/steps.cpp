#include "steps.h"

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <utility>
#include <vector>

#include "../arrays.h"
#include "../output.h"
#include "data/text.h"
#include "editing.h"
#include "ingot/device.h"
#include "ingot/files.h"
#include "ingot/quantize.h"
#include "modules/printing.h"
#include "program/files.h"
#include "program/relaxed_json.h"

namespace ingot::driver {
namespace {

using mgx::fail;
namespace fs = std::filesystem;

const std::string& only_word(const char* flag, const std::string& name, const Words& words) {
  if (words.size() != 1)
    fail<OptionError>("{} needs one word after @{}, but has {}: quote it", flag, name, words.size());
  return words[0];
}

mgx::Range one_range(const char* flag, const std::string& text) {
  const std::vector<mgx::Range> ranges = mgx::parse_ranges(text);
  if (ranges.size() != 1) fail<OptionError>("{} is '{}', but must give one axis", flag, text);
  return ranges[0];
}

std::map<std::string, Extents> input_sizes(const Flags& flags) {
  std::map<std::string, Extents> sizes;
  for (const auto& [name, words] : flags.by_name("--input-dim")) {
    Extents& lens = sizes[name];
    for (const std::string& word : words) lens.push_back(OptionText{"--input-dim", word}.integer());
  }
  return sizes;
}

mgx::ParseOptions parse_options(const Flags& flags) {
  mgx::ParseOptions options = {.sizes = input_sizes(flags)};
  if (const auto range = flags.value("--default-dyn-dim")) {
    options.default_range = one_range("--default-dyn-dim", range->value);
  } else {
    options.default_size = flags.integer("--batch", 1, 1);
  }
  for (const auto& [name, words] : flags.by_name("--dim-param"))
    options.by_symbol.emplace(name, one_range("--dim-param", only_word("--dim-param", name, words)));
  for (const auto& [name, words] : flags.by_name("--dyn-input-dim"))
    options.ranges[name] = mgx::parse_ranges(only_word("--dyn-input-dim", name, words));
  if (options.ranges.empty()) return options;
  // For an input that is dynamic, --input-dim gives the size of the run.
  for (const auto& [name, lens] : std::exchange(options.sizes, {})) {
    if (!options.ranges.contains(name))
      options.ranges[name] = std::vector<mgx::Range>(lens.begin(), lens.end());
  }
  return options;
}

mgx::Program small_product() {
  mgx::Program program;
  const mgx::InstructionRef a = program.main.add_parameter("a", mgx::Shape(DType::f32, {4, 5}));
  program.main.add_instruction({"dot"}, {a, program.main.add_parameter("b", mgx::Shape(DType::f32, {5, 3}))});
  return program;
}

mgx::Program read_file_of(const Flags& flags) {
  if (flags.has("--test")) return small_product();
  const fs::path file = flags.subject();
  if (file.empty()) fail<OptionError>("name a file before any flag that takes a list, or give --test");
  const std::string kind = flags.last_of({"--onnx", "--tf", "--migraphx", "--migraphx-json"});
  if (kind == "--tf" || (kind.empty() && file.extension() == ".pb")) mgx::refuse_tensorflow();
  if (kind.empty() && file.extension() == ".py")
    fail<UnsupportedError>(
        "the driver runs no Python: run the file with python -m ingot.migraphx, and save its program");
  const bool is_onnx = kind.empty() ? mgx::lowercase(file.extension()) == ".onnx" : kind == "--onnx";
  return is_onnx ? parse_file(file, parse_options(flags)) : mgx::load(file, mgx::Gpu::first);
}

mgx::Program trimmed(const mgx::Program& program, std::size_t dropped, std::size_t kept) {
  const mgx::Program parsed = as_parsed(program);
  const std::size_t count = parsed.main.body().size() + 1;
  if (dropped >= count || kept > count - dropped)
    fail<OptionError>("--trim and --trim-size reach past the program's {} instructions", count);
  return excerpt(parsed, kept == 0 ? 0 : count - dropped - kept, count - dropped);
}

std::string program_as(const std::string& form, const mgx::Program& program, const Flags& flags) {
  if (form == "--binary") return save_bytes(program);
  if (form == "--json") return save_json(program);
  if (form == "--graphviz") return to_graphviz(program.main, flags.has("--brief"));
  if (form == "--python") return to_python(program.main);
  if (form == "--cpp") return to_cpp(program.main);
  if (form != "--netron") return program.text();
  EncodedOnnx encoded = encode_onnx(to_model(program.main), "");
  if (encoded.data) fail<OptionError>("the model is too large for one stream: give --output");
  return std::move(encoded.model);
}

Tensor load_input(const fs::path& file, const std::string& name, const mgx::Shape& shape) {
  const bool is_array = mgx::is_among(file.extension().string(), ".npy .npz .pb");
  return is_array ? mgx::as_argument(cli::read_array(file, mgx::declaration(name, shape)))
                  : mgx::load_argument(file);
}

Tensor generate_input(const std::string& name, const mgx::Shape& shape) {
  const std::uint64_t seed = std::hash<std::string>()(name);
  if (is_float(shape.type())) return generate_argument(shape, seed);
  return generate_argument(shape.with_type(DType::boolean), seed).cast(shape.type());
}

}  // namespace

void protect_files(const Flags& flags, std::vector<fs::path> read) {
  read.emplace_back(flags.subject());
  for (const std::string& file : flags.list("--compiled-model")) read.emplace_back(file);
  for (const auto& [name, words] : flags.by_name("--load-arg"))
    read.insert(read.end(), words.begin(), words.end());
  const auto protect = [&](const char* flag, const fs::path& written) {
    for (const fs::path& file : read) {
      if (std::error_code absent; fs::equivalent(file, written, absent))
        fail<OptionError>("{} would change '{}', which this command reads: give another name", flag,
                          written.string());
    }
  };
  for (const std::string& file : flags.list("--log-file")) protect("--log-file", file);
  if (const std::optional<OptionText> output = flags.value("--output")) {
    protect("--output", output->value);
    if (flags.has("--netron")) protect("--output", data_file_for(output->value));
  }
}

mgx::Program read_program(const Flags& flags, bool will_compile) {
  if (flags.has("--mlir"))
    fail<UnsupportedError>("Ingot has no MLIR: leave out --mlir, and it compiles its own kernels");
  mgx::Program program = read_file_of(flags);
  if (program.main.source()) protect_files(flags, program.main.source()->data_files);
  if (flags.has("--strip-context") && program.executable)
    program = {mgx::Module(to_model(program.main), program.main.parameters()), program.precision,
               program.keep_float};
  if (flags.has("--output-names")) program = with_outputs(program, flags.list("--output-names"));
  if (const std::int64_t dropped = flags.integer("--trim", 0);
      dropped > 0 || flags.integer("--trim-size", 0) > 0)
    program = trimmed(program, std::max<std::int64_t>(dropped, 1), flags.integer("--trim-size", 0));
  if (flags.has("--replace-literals")) program = with_literals_as_parameters(program);
  if (flags.has("--optimize") && !will_compile && !program.executable)
    program = after_pass(after_pass(program, "eliminate_identity"), "propagate_constant");
  for (const std::string& pass : flags.list("--apply-pass")) program = after_pass(program, pass);
  return program;
}

void write_program(const mgx::Program& program, const Flags& flags) {
  const std::optional<OptionText> output = flags.value("--output");
  std::string form =
      flags.last_of({"--binary", "--json", "--text", "--graphviz", "--python", "--cpp", "--netron"});
  if (form.empty()) form = output ? "--binary" : "--text";
  if (output && form == "--binary") return save(program, output->value);
  if (output && form == "--netron") return write_onnx(to_model(program.main), output->value);
  const std::string contents = program_as(form, program, flags);
  if (output) return write_file(output->value, contents);
  if (form == "--text") return cli::write_line(contents);
  std::fwrite(contents.data(), 1, contents.size(), stdout);
}

mgx::Arguments make_inputs(const mgx::Program& program, const Flags& flags) {
  const mgx::Parameters& parameters = program.main.parameters();
  const std::map<std::string, Extents> sizes = input_sizes(flags);
  const auto shape_for = [&](const std::string& name, const char* flag) {
    const mgx::Shape* shape = find_shape(parameters, name);
    if (shape == nullptr) {
      fail<OptionError>("{} names '{}', but the parameters are: {}", flag, name,
                        mgx::joined(parameters, ", ", [](const auto& each) { return each.first; }));
    }
    if (!shape->is_dynamic()) return *shape;
    Extents lens;
    for (const mgx::Range& axis : shape->ranges())
      lens.push_back(flags.has("--batch") && !axis.is_fixed()
                         ? flags.integer("--batch", 1, 1)
                         : std::clamp<std::int64_t>(1, axis.min, axis.max));
    return mgx::Shape(shape->type(), sizes.contains(name) ? sizes.at(name) : lens);
  };
  mgx::Arguments inputs;
  for (const auto& [flag, value] : {std::pair("--fill0", 0.0), std::pair("--fill1", 1.0)}) {
    for (const std::string& name : flags.list(flag)) {
      const mgx::Shape shape = shape_for(name, flag);
      const Tensor one = Tensor::from_doubles(shape.type(), {1}, {&value, 1});
      inputs[name] = mgx::host_copy(one.strided(shape.lens(), Extents(shape.rank(), 0)));
    }
  }
  for (const auto& [name, words] : flags.by_name("--load-arg"))
    inputs[name] = load_input(only_word("--load-arg", name, words), name, shape_for(name, "--load-arg"));
  for (const auto& each : parameters) {
    if (!inputs.contains(each.first))
      inputs[each.first] = generate_input(each.first, shape_for(each.first, ""));
  }
  return inputs;
}

void compile_program(mgx::Program& program, const Flags& flags, const mgx::Arguments& inputs) {
  const std::string place = flags.last_of({"--gpu", "--cpu", "--ref"});
  const mgx::Target target = get_target(place.empty() ? "gpu" : place.substr(2), mgx::Gpu::first);
  const std::string narrow = flags.last_of({"--int8", "--fp8", "--int4-weights"});
  if (flags.has("--int8") + flags.has("--fp8") + flags.has("--int4-weights") > 1)
    fail<OptionError>("give only one of --int8, --fp8 and --int4-weights");
  if (const std::string half = flags.last_of({"--fp16", "--bf16"}); !half.empty())
    program.halve(parse_precision(half.substr(2)), {"all"});
  if (narrow == "--int4-weights") {
    Quantized result =
        quantize(program.uncompiled("quantizing"), {.target = target.backend, .precision = Precision::int4});
    program.adopt(std::move(result.model), Precision::int4, std::move(result.keep_float));
  } else if (!narrow.empty()) {
    program.quantize(parse_precision(narrow.substr(2)), target, {inputs}, {"convolution", "dot"});
  }
  program.compile(target, {flags.has("--enable-offload-copy"),
                           flags.has("--exhaustive-tune") ? Tune::exhaustive : Tune::quick});
}

mgx::Arguments placed(const mgx::Program& compiled, mgx::Arguments inputs) {
  const mgx::Executable& executable = compiled.compiled();
  if (!executable.description.buffer_names) return inputs;
  const std::shared_ptr<Device> device = device_of(executable.target);
  const auto allocate = [&](DType type, const Extents& lens) {
    return device ? allocate_tensor(*device, type, lens) : Tensor::empty(type, lens);
  };
  // A dynamic output's parameter may be too small for these inputs, so a run gives the sizes.
  const bool is_dynamic =
      std::ranges::any_of(executable.buffers(), [](const auto& each) { return each.second.is_dynamic(); });
  const Outputs outputs = is_dynamic ? executable.program.run(executable.inputs_of(inputs)) : Outputs();
  for (auto& [name, tensor] : inputs) {
    const Tensor on_host = std::exchange(tensor, allocate(tensor.dtype(), tensor.shape()));
    copy(on_host, tensor);
  }
  for (const auto& [name, shape] : executable.buffers()) inputs[name] = allocate(shape.type(), shape.lens());
  for (const auto& [output, value] : outputs) {
    const auto name = executable.description.buffer_names->find(output);
    if (name != executable.description.buffer_names->end() && inputs.contains(name->second))
      inputs[name->second] = allocate(std::get<Tensor>(value).dtype(), std::get<Tensor>(value).shape());
  }
  return inputs;
}

}  // namespace ingot::driver
