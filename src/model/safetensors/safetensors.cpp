// A safetensors file is the length of a header in 8 bytes, that header in JSON, and then the tensors' bytes,
// end to end. The header gives each tensor's type, shape and range of those bytes.
#include "model/safetensors/safetensors.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <span>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "base/check.h"
#include "base/interrupt.h"
#include "model/json.h"

namespace ingot {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t length_bytes = 8;
/// The format's own limit.
constexpr std::uint64_t most_header_bytes = 100'000'000;
constexpr std::int64_t unlimited = std::numeric_limits<std::int64_t>::max();

constexpr std::pair<std::string_view, DType> type_names[] = {
    {"BOOL", DType::boolean},     {"U8", DType::u8},          {"I8", DType::i8},
    {"U16", DType::u16},          {"I16", DType::i16},        {"U32", DType::u32},
    {"I32", DType::i32},          {"U64", DType::u64},        {"I64", DType::i64},
    {"F16", DType::f16},          {"BF16", DType::bf16},      {"F32", DType::f32},
    {"F64", DType::f64},          {"F8_E5M2", DType::f8e5m2}, {"F8_E8M0", DType::f8e8m0},
    {"F8_E4M3", DType::f8e4m3fn},
};

std::string read_header(const InputFile& file) {
  std::string start(std::min<std::int64_t>(file.size(), 32), '\0');
  file.read(0, std::as_writable_bytes(std::span(start)));
  if (start.starts_with("version https://git-lfs"))
    fail<ModelError>("it is a Git LFS pointer, not the weights; fetch them with `git lfs pull`");
  if (file.size() < length_bytes) fail<ModelError>("it is truncated: it has only {} bytes", file.size());
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), length_bytes);
  if (length > std::min<std::uint64_t>(most_header_bytes, file.size() - length_bytes)) {
    fail<ModelError>("its header is damaged or truncated: it claims {} bytes, in a file of {}", length,
                     file.size());
  }
  std::string header(length, '\0');
  file.read(length_bytes, std::as_writable_bytes(std::span(header)));
  return header;
}

DType type_of(const Json& name) {
  for (const auto& [known, type] : type_names) {
    if (name.string() == known) return type;
  }
  name.refuse("Ingot does not read that element type");
}

Extents shape_of(const Json& list) {
  const std::vector<Json> sizes = list.items();
  if (!list || sizes.size() > most_axes) list.expected(text("a list of at most {} sizes", most_axes));
  Extents shape;
  for (const Json& size : sizes) shape.push_back(size.integer(0, unlimited));
  return shape;
}

std::int64_t bytes_of(const StoredTensor& tensor) {
  // An empty tensor's strides must fit too.
  auto bytes = static_cast<std::int64_t>(size_of(tensor.dtype));
  for (const std::int64_t size : tensor.shape) bytes = checked_mul(bytes, std::max<std::int64_t>(size, 1));
  return std::ranges::count(tensor.shape, 0) > 0 ? 0 : bytes;
}

StoredTensors read_index(const std::shared_ptr<const InputFile>& file) {
  const std::string header = read_header(*file);
  const std::int64_t first = length_bytes + std::ssize(header);
  const std::int64_t data_bytes = file->size() - first;
  const Json entries = Json::parse(header, "its header");
  if (!entries) entries.expected("an object");

  StoredTensors tensors;
  std::vector<std::tuple<std::int64_t, std::int64_t, std::string>> ranges;
  for (const auto& [name, entry] : entries.members()) {
    if (name == "__metadata__") continue;
    StoredTensor tensor = {type_of(entry["dtype"]), shape_of(entry["shape"]), file};
    const std::vector<Json> offsets = entry["data_offsets"].items();
    if (offsets.size() != 2) entry["data_offsets"].expected("two offsets");
    const std::int64_t begin = offsets[0].integer(0, unlimited);
    const std::int64_t end = offsets[1].integer(begin, unlimited);
    if (end > data_bytes) {
      fail<ModelError>("it is truncated or damaged: tensor '{}' ends at byte {}, past the {} bytes of data",
                       name, end, data_bytes);
    }
    if (end - begin != bytes_of(tensor)) {
      fail<ModelError>("tensor '{}' is {}{}, which needs {} bytes, but it has {}", name, tensor.dtype,
                       tensor.shape, bytes_of(tensor), end - begin);
    }
    tensor.offset = first + begin;
    tensors.emplace(name, std::move(tensor));
    if (end > begin) ranges.emplace_back(begin, end, name);
  }

  std::ranges::sort(ranges);
  std::int64_t covered = 0;
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    const auto& [begin, end, name] = ranges[i];
    if (i > 0 && begin < std::get<1>(ranges[i - 1]))
      fail<ModelError>("tensors '{}' and '{}' overlap", std::get<2>(ranges[i - 1]), name);
    covered += end - begin;
  }
  if (covered != data_bytes)
    fail<ModelError>("it is damaged: {} bytes of its data belong to no tensor", data_bytes - covered);
  return tensors;
}

bool is_present(const fs::path& path) {
  std::error_code absent;
  return fs::exists(fs::symlink_status(path, absent));
}

}  // namespace

Tensor StoredTensor::read() const {
  const Tensor tensor = Tensor::empty(dtype, shape);
  file->read_in_parallel(offset, {tensor.data_as<std::byte>(), static_cast<std::size_t>(tensor.bytes())});
  return tensor;
}

StoredTensors open_safetensors(const fs::path& file) try {
  return read_index(std::make_shared<const InputFile>(file));
} catch (const UnsupportedError& error) {
  fail<UnsupportedError>("cannot read '{}' as safetensors: {}", file, error.what());
} catch (const ModelError& error) {
  fail<ModelError>("cannot read '{}' as safetensors: {}", file, error.what());
}

StoredTensors open_safetensors_folder(const fs::path& folder) {
  if (is_present(folder / "model.safetensors")) return open_safetensors(folder / "model.safetensors");
  const fs::path index = folder / "model.safetensors.index.json";
  if (!is_present(index)) {
    const bool has_pickles =
        is_present(folder / "pytorch_model.bin") || is_present(folder / "pytorch_model.bin.index.json");
    fail<FileError>("'{}' has neither model.safetensors nor model.safetensors.index.json{}", folder,
                    has_pickles
                        ? ". Its pytorch_model.bin is a pickle, which can run code, so Ingot does not "
                          "read it; convert it with transformers' save_pretrained"
                        : "");
  }

  const Json places = Json::read(index)["weight_map"];
  if (!places) places.expected("an object");
  std::map<std::string, StoredTensors> shards;
  StoredTensors tensors;
  for (const auto& [name, place] : places.members()) {
    const std::string shard = place.string();
    if (!shards.contains(shard)) {
      if (shard.find_first_of(std::string_view("/\0", 2)) != std::string::npos)
        place.expected("the name of a file in the same folder");
      if (!is_present(folder / shard))
        fail<FileError>("the shard '{}' is missing, though '{}' lists it", shard, index);
      shards[shard] = open_safetensors(folder / shard);
    }
    const auto found = shards[shard].find(name);
    if (found == shards[shard].end())
      fail<ModelError>("the shard '{}' lacks the tensor '{}', which '{}' places in it", shard, name, index);
    tensors.insert(*found);
  }
  return tensors;
}

ByteSource safetensors_of(std::vector<PendingTensor> tensors) {
  // With the widest elements first, every tensor is aligned.
  std::ranges::stable_sort(tensors, std::greater(), [](const PendingTensor& t) { return size_of(t.dtype); });
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::int64_t end = 0;
  for (const PendingTensor& tensor : tensors) {
    const auto* type =
        std::ranges::find(type_names, tensor.dtype, &std::pair<std::string_view, DType>::second);
    INGOT_CHECK(type != std::end(type_names));
    const std::int64_t begin = std::exchange(end, end + bytes_of({tensor.dtype, tensor.shape}));
    header += text(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", Json::quoted(tensor.name),
                   type->first, tensor.shape, begin, end);
  }
  header += '}';
  header.resize(round_up(std::ssize(header), length_bytes), ' ');
  return [header, tensors = std::move(tensors)](const ByteSink& write) {
    const std::uint64_t length = header.size();
    write({reinterpret_cast<const char*>(&length), length_bytes});
    write(header);
    for (const PendingTensor& pending : tensors) {
      poll_interrupt();
      const Tensor tensor = leased(pending.make()).dense();
      INGOT_CHECK(tensor.dtype() == pending.dtype && tensor.shape() == pending.shape);
      write({tensor.data_as<char>(), static_cast<std::size_t>(tensor.bytes())});
    }
  };
}

}  // namespace ingot
