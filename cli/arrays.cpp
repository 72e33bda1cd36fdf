#include "arrays.h"

#include <fmt/core.h>
#include <minizip/unzip.h>

#include <algorithm>

#include "ingot/error.h"
#include "ingot/files.h"
#include "npy.h"
#include "output.h"

namespace ingot::cli {
namespace {

namespace fs = std::filesystem;

/// An array of a file. It is decoded only if it is wanted, as others may hold anything, such as labels as
/// text.
struct Entry {
  std::string name;
  std::function<Tensor(std::optional<DType> expected)> decode;
};

std::vector<Entry> npz_entries(const fs::path& file) {
  const auto require = [file](bool holds) {
    if (!holds)
      throw FileError(fmt::format("cannot read '{}' as .npz: it is truncated or damaged", file.string()));
  };
  const std::shared_ptr<void> archive(unzOpen64(file.c_str()), unzClose);
  require(archive != nullptr);
  constexpr std::size_t buffer_size = UINT16_MAX;  // The longest name, and the most that minizip 1.2 takes.
  std::vector<Entry> entries;
  for (int status = unzGoToFirstFile(archive.get()); status != UNZ_END_OF_LIST_OF_FILE;
       status = unzGoToNextFile(archive.get())) {
    unz_file_info64 about;
    unz64_file_pos place;
    std::string member(buffer_size, '\0');
    require(status == UNZ_OK && unzGetFilePos64(archive.get(), &place) == UNZ_OK &&
            unzGetCurrentFileInfo64(archive.get(), &about, member.data(), member.size(), nullptr, 0, nullptr,
                                    0) == UNZ_OK);
    member.resize(about.size_filename);
    if (!member.ends_with(".npy"))
      throw FileError(
          fmt::format("'{}' is a zip archive, but not .npz: it holds '{}'", file.string(), member));
    const auto decode = [=](std::optional<DType> expected) {
      require(unzGoToFilePos64(archive.get(), &place) == UNZ_OK &&
              unzOpenCurrentFile(archive.get()) == UNZ_OK);
      std::string contents;
      std::string buffer(buffer_size, '\0');
      while (const int count = unzReadCurrentFile(archive.get(), buffer.data(), buffer_size)) {
        require(count > 0);
        contents.append(buffer, 0, count);
      }
      require(unzCloseCurrentFile(archive.get()) == UNZ_OK);
      return parse_npy(contents, fmt::format("{} in {}", member, file.string()), expected);
    };
    entries.push_back({member.substr(0, member.size() - 4), decode});
  }
  return entries;
}

/// NumPy's files are known by their contents. A protobuf message has no mark but its file's name.
std::vector<Entry> entries_of(const fs::path& path, std::vector<fs::path>* data_files = nullptr) {
  const Tensor file = map_file(path);
  const std::string_view contents(file.data_as<char>(), file.bytes());
  if (contents.starts_with("PK\x03\x04")) return npz_entries(path);
  if (path.extension() != ".pb" || contents.starts_with(npy_magic))
    return {
        {path.stem(), [file, contents, path](auto expected) { return parse_npy(contents, path, expected); }}};
  const NamedTensor named = read_tensor_file(path, data_files);
  return {{named.name, [named](auto) { return named.tensor; }}};
}

/// The file in which a folder holds an input, if it does.
std::optional<fs::path> file_of(const fs::path& folder, const std::vector<ValueInfo>& inputs, std::size_t i) {
  for (const fs::path& file : {folder / npy_name(inputs[i].name), folder / fmt::format("input_{}.pb", i)}) {
    if (std::error_code absent; fs::exists(file, absent)) return file;
  }
  return std::nullopt;
}

bool holds_one_sample(const fs::path& folder, const std::vector<ValueInfo>& inputs) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (file_of(folder, inputs, i)) return true;
  }
  return false;
}

}  // namespace

Tensor read_array(const fs::path& file, const ValueInfo& input) {
  const std::vector<Entry> entries = entries_of(file);
  const auto entry =
      entries.size() == 1 ? entries.begin() : std::ranges::find(entries, input.name, &Entry::name);
  if (entry == entries.end())
    throw InputError(
        fmt::format("'{}' holds {}, but not '{}'", file.string(), quoted_names(entries), input.name));
  return entry->decode(input.dtype);
}

Inputs read_arrays(const fs::path& path, const std::vector<ValueInfo>& inputs) {
  Inputs found;
  if (fs::is_directory(path)) {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (const auto file = file_of(path, inputs, i)) found[inputs[i].name] = read_array(*file, inputs[i]);
    }
    if (found.empty()) {
      throw InputError(fmt::format("'{}' holds no NAME.npy or input_N.pb for the model's inputs: {}",
                                   path.string(), quoted_names(inputs)));
    }
    return found;
  }
  if (inputs.size() == 1) return {{inputs[0].name, read_array(path, inputs[0])}};
  const std::vector<Entry> entries = entries_of(path);
  for (const ValueInfo& input : inputs) {
    const auto entry = std::ranges::find(entries, input.name, &Entry::name);
    if (entry != entries.end()) found[input.name] = entry->decode(input.dtype);
  }
  if (found.empty() && entries.size() == 1 &&
      std::ranges::count(inputs, false, &ValueInfo::is_optional) == 1) {
    const ValueInfo& required = *std::ranges::find(inputs, false, &ValueInfo::is_optional);
    found[required.name] = entries[0].decode(required.dtype);
  }
  if (found.empty()) {
    throw InputError(fmt::format("'{}' holds {}, but the model's inputs are {}", path.string(),
                                 quoted_names(entries), quoted_names(inputs)));
  }
  return found;
}

std::vector<fs::path> files_read(const fs::path& path, const std::vector<ValueInfo>& inputs) {
  std::vector<fs::path> files;
  const auto add = [&](const fs::path& file) {
    files.push_back(file);
    if (file.extension() == ".pb") entries_of(file, &files);
  };
  if (!fs::is_directory(path)) add(path);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (const auto file = file_of(path, inputs, i)) add(*file);
  }
  return files;
}

std::vector<fs::path> parts_of_set(const fs::path& path, const std::vector<ValueInfo>& inputs) {
  // Where there is one input, a folder's arrays are all samples, even if one has that input's name.
  if (!fs::is_directory(path) || (inputs.size() > 1 && holds_one_sample(path, inputs))) return {path};
  std::vector<fs::path> parts;
  for (const fs::path& entry : fs::directory_iterator(path)) {
    const std::string name = entry.filename();
    const bool is_array = name.ends_with(".npy") || name.ends_with(".npz") ||
                          (name.ends_with(".pb") && !name.starts_with("output_"));
    if (!name.starts_with('.') && (fs::is_directory(entry) ? holds_one_sample(entry, inputs) : is_array))
      parts.push_back(entry);
  }
  if (parts.empty())
    throw FileError(
        fmt::format("'{}' holds no .npy, .npz or .pb file, and no folder of inputs", path.string()));
  std::ranges::sort(parts);
  return parts;
}

std::string npy_name(const std::string& name) {
  std::string escaped;
  for (const char letter : name) {
    const bool is_plain = letter != '/' && letter != '%' && (letter < 0 || letter >= ' ');
    escaped += is_plain ? std::string(1, letter) : fmt::format("%{:02X}", int{letter});
  }
  return escaped + ".npy";
}

}  // namespace ingot::cli
