#include "calibration_table.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <sstream>

#include "ingot/error.h"
#include "ingot/files.h"

namespace ingot::ort {
namespace {

constexpr double largest_int8 = 127;

/// The one FlatBuffers schema that is needed: a table of a vector of tables of two strings.
class FlatTable {
 public:
  explicit FlatTable(std::string_view bytes) : bytes_(bytes) {}

  Ranges read() const {
    Ranges ranges;
    const std::size_t list = field(follow(0), 0);
    for (std::size_t i = 0; i < at<std::uint32_t>(list); ++i) {
      const std::size_t pair = follow(list + 4 + 4 * i);
      ranges[string(field(pair, 0))] = std::stod(string(field(pair, 1)));
    }
    return ranges;
  }

 private:
  std::string_view part(std::size_t start, std::size_t size) const {
    if (start > bytes_.size() || size > bytes_.size() - start) throw std::out_of_range("an offset");
    return bytes_.substr(start, size);
  }
  template <class T>
  T at(std::size_t place) const {
    T value;
    std::memcpy(&value, part(place, sizeof value).data(), sizeof value);
    return value;
  }
  std::size_t follow(std::size_t place) const { return place + at<std::uint32_t>(place); }
  std::size_t field(std::size_t table, std::size_t number) const {
    return follow(table + at<std::uint16_t>(table - at<std::int32_t>(table) + 4 + 2 * number));
  }
  std::string string(std::size_t place) const {
    return std::string(part(place + 4, at<std::uint32_t>(place)));
  }

  std::string_view bytes_;
};

/// After a header, each line is a name, a colon and the bits of a float32 scale in hexadecimal.
Ranges read_tensorrt_table(std::string contents) {
  std::ranges::replace(contents, '\r', '\n');
  Ranges ranges;
  std::istringstream lines(contents);
  std::string line;
  for (std::getline(lines, line); std::getline(lines, line);) {
    if (line.find_first_not_of(' ') == line.npos) continue;
    const std::size_t colon = line.rfind(':');
    if (colon == line.npos) throw std::invalid_argument("a line");
    const auto bits = static_cast<std::uint32_t>(std::stoul(line.substr(colon + 1), nullptr, 16));
    ranges[line.substr(0, colon)] = largest_int8 * std::bit_cast<float>(bits);
  }
  return ranges;
}

}  // namespace

Ranges read_calibration_table(const std::filesystem::path& file) {
  const std::string contents = read_file(file);
  try {
    return contents.starts_with("TRT-") ? read_tensorrt_table(contents) : FlatTable(contents).read();
  } catch (const std::logic_error&) {
    throw OptionError(fmt::format(
        "'{}' is damaged, or is neither ONNX Runtime's calibration.flatbuffers nor TensorRT's table",
        file.string()));
  }
}

}  // namespace ingot::ort
