#include "runtime/saved_program.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/check.h"
#include "base/hash.h"
#include "ingot/option_table.h"

namespace ingot::runtime {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::int64_t format_version = 2;
/// From format 2 on, a tensor of so many bytes has a record of its own, after the contents.
constexpr std::int64_t least_weight_bytes = 1024;
constexpr std::size_t digest_size = 32;
constexpr std::size_t header_size = saved_magic.size() + 2 * sizeof(std::int64_t) + digest_size;

// The fields of each record, in the file's order. `file` is a Writer, which changes none of them, or a
// Reader.
void fields(auto& file, DeclaredDim& x) { file(x.size, x.name); }
void fields(auto& file, ValueInfo& x) {
  file(x.name, x.dtype, x.shape, x.is_sequence, x.is_optional, x.unsupported_type);
}
void fields(auto& file, ModelNode& x) {
  file(x.name, x.domain, x.op_type, x.inputs, x.outputs, x.attributes, x.opset);
}
void fields(auto& file, ModelGraph& x) { file(x.name, x.inputs, x.outputs, x.nodes, x.initializers); }
void fields(auto& file, Model& x) { file(x.source, x.opsets, x.graph); }
void fields(auto& file, SavedPlan& x) { file(x.signature.form, x.signature.sizes, x.observed); }

/// Options go by name, so that one can be added without a new format.
void for_each_saved_option(const auto& visit) {
  for (const OptionInfo& option : option_table()) {
    if (option.saved == OptionInfo::Saved::never) continue;
    std::visit(Overloaded{[&](OptionInfo::Shapes) {
                            visit(option, "input_shapes", &Options::input_shapes);
                            visit(option, "symbol_sizes", &Options::symbol_sizes);
                          },
                          [&](auto member) { visit(option, option.name, member); }},
               option.member);
  }
}

class Writer {
 public:
  void operator()(const auto&... items) { (put(items), ...); }

  std::string bytes;
  /// The tensors whose elements it has left out.
  std::vector<Tensor> weights;

 private:
  void put(std::int64_t number) { bytes.append(reinterpret_cast<const char*>(&number), sizeof number); }
  void put(double number) { put(std::bit_cast<std::int64_t>(number)); }
  void put(float number) { put(std::bit_cast<std::uint32_t>(number)); }

  void put(const std::string& text) {
    put(text.size());
    bytes += text;
  }

  void put(const std::filesystem::path& path) { put(path.native()); }

  void put(const Tensor& tensor) {
    put(tensor.defined());
    if (!tensor.defined()) return;
    (*this)(tensor.dtype(), tensor.shape());
    if (tensor.bytes() >= least_weight_bytes) return weights.push_back(tensor);
    bytes.append(tensor.to_host().dense().data_as<char>(), tensor.bytes());
  }

  void put(const std::shared_ptr<const ModelGraph>& graph) { put(*graph); }

  void put(const Attribute& attribute) {
    put(attribute.index());
    std::visit(*this, attribute);
  }

  template <class T>
  void put(const T& item) {
    if constexpr (std::is_integral_v<T>) {
      put(static_cast<std::int64_t>(item));
    } else if constexpr (std::is_enum_v<T>) {
      put(to_string(item));
    } else if constexpr (requires { item.has_value(); }) {
      put(item.has_value());
      if (item) put(*item);
    } else if constexpr (requires { item.second; }) {
      (*this)(item.first, item.second);
    } else if constexpr (requires { item.begin(); }) {
      put(item.size());
      for (const auto& element : item) put(element);
    } else {
      fields(*this, const_cast<T&>(item));
    }
  }
};

/// Throws a ModelError for anything that a Writer does not write.
class Reader {
 public:
  /// Without `weights`, every tensor's elements are in `bytes`, and large ones go to `spool` if there is one.
  explicit Reader(std::string_view bytes, WeightReader* weights = nullptr, Spool* spool = nullptr)
      : rest_(bytes), weights_(weights), spool_(spool) {}

  void operator()(auto&... items) { (get(items), ...); }
  bool is_done() const { return rest_.empty(); }

  std::string_view take(std::int64_t size) {
    if (size < 0 || size > std::ssize(rest_))
      fail<ModelError>("a field of {} bytes has only {}", size, rest_.size());
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  template <class T>
  T next() {
    T item{};
    get(item);
    return item;
  }

 private:
  void get(std::int64_t& number) { std::memcpy(&number, take(sizeof number).data(), sizeof number); }
  void get(double& number) { number = std::bit_cast<double>(next<std::int64_t>()); }
  void get(float& number) { number = std::bit_cast<float>(next<std::uint32_t>()); }
  void get(std::string& text) { text = take(next<std::int64_t>()); }
  void get(std::filesystem::path& path) { path = next<std::string>(); }

  void get(DType& dtype) {
    const auto name = next<std::string>();
    const std::optional<DType> known = dtype_from_name(name);
    if (!known) fail<ModelError>("'{}' is not an element type", name);
    dtype = *known;
  }

  void get(Tensor& tensor) {
    if (!next<bool>()) return;
    const auto dtype = next<DType>();
    const auto shape = next<Extents>();
    auto size = static_cast<std::int64_t>(size_of(dtype));
    for (const std::int64_t length : shape) size = checked_mul(size, length);
    if (weights_ != nullptr && size >= least_weight_bytes) {
      tensor = weights_->read(dtype, shape);
      return;
    }
    const std::string_view elements = take(size);
    tensor = Tensor::empty(dtype, shape);
    std::ranges::copy(elements, tensor.data_as<char>());
    if (spool_ != nullptr) spool_->take(tensor);
  }

  void get(std::shared_ptr<const ModelGraph>& graph) {
    constexpr int deepest_nesting = 256;
    if (++depth_ > deepest_nesting) fail<ModelError>("its graphs nest more than {} deep", deepest_nesting);
    graph = std::make_shared<const ModelGraph>(next<ModelGraph>());
    --depth_;
  }

  template <std::size_t index = 0>
  Attribute attribute_of_kind(std::int64_t kind) {
    if constexpr (index == std::variant_size_v<Attribute>) {
      fail<ModelError>("{} is not a kind of attribute", kind);
    } else {
      if (kind != index) return attribute_of_kind<index + 1>(kind);
      return Attribute(std::in_place_index<index>, next<std::variant_alternative_t<index, Attribute>>());
    }
  }
  void get(Attribute& attribute) { attribute = attribute_of_kind(next<std::int64_t>()); }

  template <class T>
  void get(T& item) {
    if constexpr (std::is_integral_v<T>) {
      item = static_cast<T>(next<std::int64_t>());
    } else if constexpr (std::is_enum_v<T>) {
      item = parse_choice<T>(next<std::string>());
    } else if constexpr (requires { item.has_value(); }) {
      if (next<bool>()) item = next<typename T::value_type>();
    } else if constexpr (requires { typename T::mapped_type; }) {
      for (auto count = next<std::int64_t>(); count > 0; --count) get(item[next<std::string>()]);
    } else if constexpr (requires { item.begin(); }) {
      for (auto count = next<std::int64_t>(); count > 0; --count) get(item.emplace_back());
    } else {
      fields(*this, item);
    }
  }

  std::string_view rest_;
  WeightReader* weights_;
  Spool* spool_;
  int depth_ = 0;
};

using EncodedOptions = std::map<std::string, std::string>;

EncodedOptions encode_options(const Options& options) {
  const Options defaults;
  EncodedOptions encoded;
  for_each_saved_option([&](const OptionInfo& option, const char* name, auto member) {
    if (option.saved == OptionInfo::Saved::if_changed && options.*member == defaults.*member) return;
    Writer writer;
    writer(options.*member);
    encoded[name] = std::move(writer.bytes);
  });
  return encoded;
}

SavedProgram decode_contents(Reader reader) {
  const auto compiled = std::make_shared<SavedProgram::Compiled>();
  SavedProgram program = {.compiled = compiled};
  EncodedOptions options;
  reader(options, compiled->plans, compiled->cache, program.model);
  if (!reader.is_done()) fail<ModelError>("bytes follow its model");
  for_each_saved_option([&](const OptionInfo&, const char* name, auto member) {
    if (const auto entry = options.extract(name)) Reader(entry.mapped())(program.options.*member);
  });
  if (!options.empty()) fail<OptionError>("it has the option '{}'", options.begin()->first);
  return program;
}

}  // namespace

void encode(const SavedProgram& saved, const ByteSink& write) {
  const SavedProgram::Compiled nothing;
  const SavedProgram::Compiled& compiled = saved.compiled ? *saved.compiled : nothing;
  Writer contents;
  contents(encode_options(saved.options), compiled.plans, compiled.cache, saved.model);
  Writer header;
  header.bytes = saved_magic;
  header(format_version, contents.bytes.size());
  write(header.bytes + digest(contents.bytes));
  write(contents.bytes);
  write_weights(contents.weights, write);
}

SavedProgram decode(std::string_view bytes, const std::string& subject, const InputFile* file, Spool* spool) {
  if (!bytes.starts_with(saved_magic)) fail<ModelError>("{} is not a saved Ingot program", subject);
  if (bytes.size() < header_size) fail<ModelError>("{} is damaged: it ends within its header", subject);
  Reader reader(bytes.substr(saved_magic.size()));
  const auto version = reader.next<std::int64_t>();
  if (version > format_version) {
    fail<UnsupportedError>("{} has format {}, but this release of Ingot reads formats up to {}", subject,
                           version, format_version);
  }
  try {
    if (version < 1) fail<ModelError>("there is no format {}", version);
    const auto size = reader.next<std::int64_t>();
    const std::string_view checksum = reader.take(digest_size);
    const std::string_view rest = bytes.substr(header_size);
    if (size < 0 || size > std::ssize(rest) || (version == 1 && size != std::ssize(rest))) {
      fail<ModelError>("{} bytes follow its header, which promises {}", rest.size(), size);
    }
    const std::string_view contents = rest.substr(0, size);
    if (checksum != digest(contents)) fail<ModelError>("its checksum does not match");
    WeightReader weights(rest.substr(size), file, spool);
    SavedProgram saved = decode_contents(Reader(contents, version > 1 ? &weights : nullptr, spool));
    if (!weights.is_done()) fail<ModelError>("bytes follow its weights");
    return saved;
  } catch (const ModelError& error) {
    fail<ModelError>("{} is damaged: {}", subject, error.what());
  } catch (const OptionError& error) {
    fail<UnsupportedError>("{} needs a newer release of Ingot: {}", subject, error.what());
  }
}

}  // namespace ingot::runtime

std::string ingot::serialize(const SavedProgram& saved) {
  std::string bytes;
  runtime::encode(saved, [&](std::string_view piece) { bytes += piece; });
  return bytes;
}
