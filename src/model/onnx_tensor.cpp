#include "model/onnx_tensor.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <map>

#include "base/bit_packing.h"
#include "base/check.h"
#include "model/wire.h"

namespace ingot {

static_assert(std::endian::native == std::endian::little, "ONNX's raw data is copied as it is");

struct TensorReader::Fields {
  std::string name;
  Extents shape;
  std::int64_t type = 0;
  std::optional<std::string_view> raw;
  std::vector<float> floats;
  std::vector<double> doubles;
  std::vector<std::int64_t> integers;
  bool is_external = false;
  /// Where large raw data goes, if not to the heap.
  Spool* spool = nullptr;
  std::map<std::string, std::string> external;
};

namespace {

using wire::bytes;
using wire::varint;

constexpr std::int64_t most_sparse_growth = 1000;

std::pair<std::string, std::string> read_entry(std::string_view message) {
  std::pair<std::string, std::string> entry;
  for (wire::Reader reader = wire::open(message); reader.next();) {
    switch (reader.tag_and_type()) {
      case bytes(1): entry.first = reader.get_string(); break;
      case bytes(2): entry.second = reader.get_string(); break;
      default: reader.skip();
    }
  }
  return entry;
}

std::int64_t count_elements(const Extents& shape) {
  if (std::ssize(shape) > most_axes)
    fail<ModelError>("it has {} axes, and the limit is {}", shape.size(), most_axes);
  std::int64_t count = 1;
  for (const std::int64_t size : shape) {
    if (size < 0) fail<ModelError>("its shape {} has a negative size", shape);
    count = checked_mul(count, size);
  }
  return count;
}

std::int64_t stored_bytes(DType dtype, const Extents& shape) {
  return divide_up(checked_mul(count_elements(shape), bits_of(dtype)), 8);
}

std::span<std::byte> bytes_of(const Tensor& tensor) {
  return {tensor.data_as<std::byte>(), static_cast<std::size_t>(tensor.bytes())};
}

/// Reads an initializer straight into the spool, unless its bytes have yet to be unpacked or checked.
Tensor read_elements(const InputFile& file, std::int64_t offset, DType dtype, const Extents& shape,
                     Spool* spool) {
  if (spool != nullptr && bits_of(dtype) >= 8 && dtype != DType::boolean)
    return spool->read(dtype, shape, file, offset);
  Tensor tensor = Tensor::empty(dtype, shape);
  file.read_in_parallel(offset, bytes_of(tensor).first(stored_bytes(dtype, shape)));
  return tensor;
}

std::int64_t parse_count(const std::map<std::string, std::string>& entries, const char* key,
                         std::int64_t fallback) {
  const auto entry = entries.find(key);
  if (entry == entries.end()) return fallback;
  const std::string& digits = entry->second;
  std::int64_t count = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), count);
  if (error != std::errc() || end != digits.data() + digits.size() || count < 0) {
    fail<ModelError>("the {} of its external data is '{}', which is not a number of bytes", key, digits);
  }
  return count;
}

bool is_lfs_pointer(const InputFile& file) {
  constexpr std::string_view start = "version https://git-lfs";
  std::string head(std::min<std::size_t>(start.size(), file.size()), '\0');
  file.read(0, std::as_writable_bytes(std::span(head)));
  return head == start;
}

template <class T>
Tensor from_list(const std::vector<T>& values, DType dtype, const Extents& shape, std::int64_t expected) {
  if (std::ssize(values) != expected) {
    fail<ModelError>("{}{} needs {} values, but it holds {}", dtype, shape, expected, values.size());
  }
  Tensor tensor = Tensor::empty(dtype, shape);
  // Narrower types, floats among them, are stored as their bits in the low end of each integer.
  const std::size_t size = size_of(dtype);
  for (std::size_t i = 0; i < values.size(); ++i)
    std::memcpy(tensor.data_as<char>() + i * size, &values[i], size);
  return tensor;
}

/// The row-major position of each of a sparse tensor's values.
std::vector<std::int64_t> sparse_positions(const Tensor& indices, const Extents& shape, std::int64_t count) {
  const bool is_flat = indices.rank() == 1;
  const Extents limits = is_flat ? Extents{count_elements(shape)} : shape;
  if (indices.dtype() != DType::i64 ||
      indices.shape() != (is_flat ? Extents{count} : Extents{count, std::ssize(shape)})) {
    fail<ModelError>("the indices {} do not suit {} values in the shape {}", indices, count, shape);
  }
  std::vector<std::int64_t> positions(count);
  const auto* index = indices.data_as<std::int64_t>();
  for (std::int64_t& position : positions) {
    for (const std::int64_t limit : limits) {
      if (*index < 0 || *index >= limit)
        fail<ModelError>("the index {} is outside the shape {}", *index, shape);
      position = position * limit + *index++;
    }
  }
  return positions;
}

}  // namespace

NamedTensor TensorReader::read(std::string_view message, Spool* spool) {
  Fields fields;
  fields.spool = spool;
  for (wire::Reader reader = wire::open(message); reader.next();) {
    switch (reader.tag_and_type()) {
      case varint(1):
      case bytes(1): wire::append(reader, fields.shape); break;
      case varint(2): fields.type = reader.get_int64(); break;
      case wire::fixed32(4):
      case bytes(4): wire::append(reader, fields.floats); break;
      case varint(5):
      case bytes(5):
      case varint(7):
      case bytes(7):
      case varint(11):
      case bytes(11): wire::append(reader, fields.integers); break;
      case bytes(8): fields.name = reader.get_string(); break;
      case bytes(9): fields.raw = wire::view(reader); break;
      case wire::fixed64(10):
      case bytes(10): wire::append(reader, fields.doubles); break;
      case bytes(13): fields.external.insert(read_entry(wire::view(reader))); break;
      case varint(14): fields.is_external = reader.get_int64() == 1; break;
      default: reader.skip();
    }
  }
  const std::optional<DType> dtype = dtype_from_onnx(fields.type);
  try {
    if (fields.type == 0) fail<ModelError>("it has no element type");
    return {fields.name, dtype ? decode(fields, *dtype) : Tensor()};
  } catch (const ModelError& error) {
    fail<ModelError>("tensor '{}': {}", fields.name, error.what());
  } catch (const FileError& error) {
    fail<FileError>("the external data of tensor '{}': {}", fields.name, error.what());
  }
}

Tensor TensorReader::decode(const Fields& fields, DType dtype) {
  const Extents& shape = fields.shape;
  const std::int64_t count = count_elements(shape);
  const int bits = bits_of(dtype);
  // A list of integers packs 2 and 4 bits into bytes as raw data does, but holds 6 bits one by one.
  bool is_packed = bits < 8;
  Tensor tensor;
  if (fields.is_external) {
    tensor = external_bytes(fields, dtype, shape);
  } else if (fields.raw) {
    tensor = inline_bytes(*fields.raw, dtype, shape, fields.spool);
  } else if (dtype == DType::f32) {
    tensor = from_list(fields.floats, dtype, shape, count);
  } else if (dtype == DType::f64) {
    tensor = from_list(fields.doubles, dtype, shape, count);
  } else {
    is_packed = bits <= 4;
    tensor = from_list(fields.integers, dtype, shape, is_packed ? stored_bytes(dtype, shape) : count);
  }
  if (is_packed) {
    unpack_bits(tensor.data(), count, bits, tensor.data());
  } else if (bits < 8) {
    for (std::byte& code : bytes_of(tensor)) code &= std::byte((1 << bits) - 1);
  } else if (dtype == DType::boolean) {
    for (std::byte& truth : bytes_of(tensor)) truth = std::byte(truth != std::byte(0));
  }
  return tensor;
}

Tensor TensorReader::inline_bytes(std::string_view raw, DType dtype, const Extents& shape, Spool* spool) {
  if (std::ssize(raw) != stored_bytes(dtype, shape)) {
    fail<ModelError>("{}{} needs {} bytes, but it holds {}", dtype, shape, stored_bytes(dtype, shape),
                     raw.size());
  }
  // Reading through the mapping would leave its pages resident beside the copy.
  constexpr std::size_t read_from_file_above = 64 << 10;
  if (file_ != nullptr && raw.size() > read_from_file_above) {
    const std::int64_t offset = reinterpret_cast<const std::byte*>(raw.data()) - file_->map().data();
    return read_elements(*file_, offset, dtype, shape, spool);
  }
  Tensor tensor = Tensor::empty(dtype, shape);
  std::ranges::copy(raw, tensor.data_as<char>());
  return tensor;
}

Tensor TensorReader::external_bytes(const Fields& fields, DType dtype, const Extents& shape) {
  const auto entry = fields.external.find("location");
  if (entry == fields.external.end() || entry->second.empty())
    fail<ModelError>("its external data has no location");
  if (!data_file_ || entry->second != data_location_) {
    data_path_ = data_folder_.resolve(entry->second);
    data_file_.emplace(data_path_);
    data_location_ = entry->second;
    data_files_.insert(data_path_);
  }

  const std::int64_t length = stored_bytes(dtype, shape);
  const std::int64_t offset = parse_count(fields.external, "offset", 0);
  if (const std::int64_t declared = parse_count(fields.external, "length", length); declared != length) {
    fail<ModelError>("{}{} needs {} bytes, but its external data has {}", dtype, shape, length, declared);
  }
  if (offset > data_file_->size() - length) {
    if (is_lfs_pointer(*data_file_)) {
      fail<FileError>("'{}' is a Git LFS pointer, not the weights; fetch them with `git lfs pull`",
                      data_path_);
    }
    fail<FileError>("'{}' is truncated: it has {} bytes, and the tensor needs {} from byte {} on", data_path_,
                    data_file_->size(), length, offset);
  }
  return read_elements(*data_file_, offset, dtype, shape, fields.spool);
}

NamedTensor TensorReader::read_sparse(std::string_view message) {
  NamedTensor values;
  Tensor indices;
  Extents shape;
  for (wire::Reader reader = wire::open(message); reader.next();) {
    switch (reader.tag_and_type()) {
      case bytes(1): values = read(wire::view(reader)); break;
      case bytes(2): indices = read(wire::view(reader)).tensor; break;
      case varint(3):
      case bytes(3): wire::append(reader, shape); break;
      default: reader.skip();
    }
  }
  if (!values.tensor.defined()) return values;
  try {
    const std::int64_t count = values.tensor.elements();
    const std::int64_t size = static_cast<std::int64_t>(size_of(values.tensor.dtype()));
    const std::int64_t dense_bytes = checked_mul(count_elements(shape), size);
    sparse_allowance_ += most_sparse_growth * values.tensor.bytes() - dense_bytes;
    if (sparse_allowance_ < 0) {
      fail<ModelError>("its {} values would expand to {} bytes, past the limit for a model's sparse tensors",
                       count, dense_bytes);
    }
    if (count > 0 && !indices.defined()) fail<ModelError>("it has values but no indices");
    const auto positions = count == 0 ? Extents() : sparse_positions(indices, shape, count);
    const Tensor dense = Tensor::zeros(values.tensor.dtype(), shape);
    for (std::int64_t i = 0; i < count; ++i) {
      std::memcpy(dense.data_as<char>() + positions[i] * size, values.tensor.data_as<char>() + i * size,
                  size);
    }
    return {values.name, dense};
  } catch (const ModelError& error) {
    fail<ModelError>("sparse tensor '{}': {}", values.name, error.what());
  }
}

}  // namespace ingot
