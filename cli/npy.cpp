#include "npy.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <numeric>

#include "ingot/error.h"
#include "ingot/files.h"
#include "output.h"

namespace ingot::cli {
namespace {

constexpr std::pair<DType, std::string_view> type_codes[] = {
    {DType::f16, "f2"}, {DType::f32, "f4"}, {DType::f64, "f8"}, {DType::boolean, "b1"},
    {DType::i8, "i1"},  {DType::i16, "i2"}, {DType::i32, "i4"}, {DType::i64, "i8"},
    {DType::u8, "u1"},  {DType::u16, "u2"}, {DType::u32, "u4"}, {DType::u64, "u8"}};

/// Empty for a type that NumPy lacks.
std::string_view code_of(DType type) {
  for (const auto& [known, code] : type_codes) {
    if (known == type) return code;
  }
  return {};
}

/// The Python dict that describes the array.
class Header {
 public:
  Header(std::string path, std::string_view file) : path_(std::move(path)) {
    if (!file.starts_with(npy_magic) || file.size() < npy_magic.size() + 6)
      throw FileError(fmt::format("{} is not a .npy file, as numpy.save writes, nor .npz or .pb", path_));
    const std::size_t length_bytes = file[npy_magic.size()] == 1 ? 2 : 4;
    std::uint32_t length = 0;
    std::memcpy(&length, &file[npy_magic.size() + 2], length_bytes);
    const std::size_t start = npy_magic.size() + 2 + length_bytes;
    end_ = start + length;
    if (end_ > file.size()) throw FileError(fmt::format("{} is truncated: it ends inside its header", path_));
    fields_ = file.substr(start, length);
  }

  std::size_t end() const { return end_; }
  bool is_column_major() const { return after("fortran_order").starts_with("True"); }
  bool is_big_endian() const { return enclosed("descr", '\'', '\'').starts_with('>'); }

  DType dtype(std::optional<DType> expected) const {
    const std::string_view description = enclosed("descr", '\'', '\'');
    const std::string_view code = description.substr(std::min<std::size_t>(1, description.size()));
    for (const auto& [type, known] : type_codes) {
      if (known == code) return type;
    }
    if (expected && code_of(*expected).empty() &&
        (code == fmt::format("V{}", size_of(*expected)) || (code == "f1" && *expected == DType::f8e5m2)))
      return *expected;
    throw FileError(fmt::format("{} has elements of type '{}', but must hold real numbers or booleans", path_,
                                description));
  }

  Extents shape() const {
    Extents sizes;
    std::string_view rest = enclosed("shape", '(', ')');
    while (!rest.empty()) {
      const auto [next, error] =
          std::from_chars(rest.data(), rest.data() + rest.size(), sizes.emplace_back());
      if (error != std::errc() || sizes.back() < 0 || std::ssize(sizes) > most_axes) damaged("shape");
      rest.remove_prefix(std::min(rest.find_first_not_of("L, ", next - rest.data()), rest.size()));
    }
    return sizes;
  }

 private:
  [[noreturn]] void damaged(std::string_view key) const {
    throw FileError(fmt::format("{} is not a plain array: its header has no valid '{}'", path_, key));
  }

  std::string_view after(std::string_view key) const {
    const std::string label = fmt::format("'{}':", key);
    const std::size_t at = fields_.find(label);
    if (at == fields_.npos) damaged(key);
    return fields_.substr(std::min(fields_.find_first_not_of(' ', at + label.size()), fields_.size()));
  }

  std::string_view enclosed(std::string_view key, char opening, char closing) const {
    const std::string_view value = after(key);
    const std::size_t close = value.find(closing, 1);
    if (!value.starts_with(opening) || close == value.npos) damaged(key);
    return value.substr(1, close - 1);
  }

  std::string path_;
  std::string_view fields_;
  std::size_t end_ = 0;
};

}  // namespace

Tensor parse_npy(std::string_view contents, const std::filesystem::path& path,
                 std::optional<DType> expected) {
  const Header header(path, contents);
  const DType dtype = header.dtype(expected);
  Extents shape = header.shape();

  const std::string_view data = contents.substr(header.end());
  const double needed =  // A double cannot overflow, and is exact for the size of any file.
      std::accumulate(shape.begin(), shape.end(), static_cast<double>(size_of(dtype)), std::multiplies<>());
  if (needed != static_cast<double>(data.size()))
    throw FileError(fmt::format("{} has {} bytes of data, but {}[{}] needs {}", path.string(), data.size(),
                                to_string(dtype), joined(shape), needed));

  if (header.is_column_major()) std::ranges::reverse(shape);
  const Tensor tensor = Tensor::empty(dtype, shape);
  auto* bytes = tensor.data_as<char>();
  std::ranges::copy(data, bytes);
  if (header.is_big_endian()) {
    for (std::size_t at = 0; at < data.size(); at += size_of(dtype))
      std::reverse(bytes + at, bytes + at + size_of(dtype));
  }
  if (dtype == DType::boolean) std::ranges::transform(data, bytes, [](char truth) { return truth != 0; });
  std::vector<int> axes(shape.size());
  std::iota(axes.rbegin(), axes.rend(), 0);
  return header.is_column_major() ? tensor.transposed(axes).dense() : tensor;
}

void write_npy(const std::filesystem::path& path, const Tensor& tensor) {
  const DType wide = is_float(tensor.dtype()) ? DType::f32 : DType::i8;
  const Tensor stored = tensor.cast(code_of(tensor.dtype()).empty() ? wide : tensor.dtype());
  std::string fields =
      fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({}{})}}", code_of(stored.dtype()),
                  joined(stored.shape()), stored.rank() == 1 ? "," : "");
  constexpr std::int64_t preamble = npy_magic.size() + 4;
  constexpr std::int64_t data_alignment = 64;
  fields.resize(((preamble + std::ssize(fields)) / data_alignment + 1) * data_alignment - preamble, ' ');
  fields.back() = '\n';

  std::string file(npy_magic);
  file += {1, 0, static_cast<char>(fields.size() % 256), static_cast<char>(fields.size() / 256)};
  file += fields;
  file.append(stored.data_as<char>(), stored.bytes());
  write_file(path, file);
}

}  // namespace ingot::cli
