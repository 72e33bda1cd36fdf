#include "base/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "base/check.h"
#include "base/draft.h"
#include "base/parallel.h"

namespace ingot {

InputFile::InputFile(const std::filesystem::path& path)
    : path_(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail<FileError>("cannot open '{}': {}", path, std::strerror(errno));
  struct stat status = {};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail<FileError>("cannot read '{}': it is {}", path,
                    S_ISDIR(status.st_mode) ? "a folder" : "not a regular file");
  }
  size_ = status.st_size;
}

InputFile::~InputFile() {
  if (mapping_ != nullptr) munmap(mapping_, size_);
  close(descriptor_);
}

void InputFile::read(std::int64_t offset, std::span<std::byte> destination) const {
  while (!destination.empty()) {
    const ssize_t count = pread(descriptor_, destination.data(), destination.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail<FileError>("cannot read '{}': {}", path_, std::strerror(errno));
    if (count == 0)
      fail<FileError>("'{}' ends at byte {}, {} bytes early", path_, offset, destination.size());
    offset += count;
    destination = destination.subspan(count);
  }
}

void InputFile::read_in_parallel(std::int64_t offset, std::span<std::byte> destination) const {
  constexpr std::int64_t huge_page = 2 << 20;
  parallel_for(std::ssize(destination), huge_page, [&](std::int64_t begin, std::int64_t end) {
    read(offset + begin, destination.subspan(begin, end - begin));
  });
}

std::span<const std::byte> InputFile::map() {
  if (mapping_ == nullptr && size_ > 0) {
    void* mapping = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor_, 0);
    if (mapping == MAP_FAILED) fail<FileError>("cannot map '{}': {}", path_, std::strerror(errno));
    mapping_ = mapping;
  }
  return {static_cast<const std::byte*>(mapping_), static_cast<std::size_t>(size_)};
}

std::string read_file(const std::filesystem::path& path) {
  const InputFile file(path);
  std::string contents(file.size(), '\0');
  file.read(0, std::as_writable_bytes(std::span(contents)));
  return contents;
}

void write_file(const std::filesystem::path& path, std::string_view contents) {
  write_streamed(path, [&](const ByteSink& write) { write(contents); });
}

std::filesystem::path destination_of(const std::filesystem::path& path) { return link_chain(path).back(); }

std::filesystem::path cache_folder() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::filesystem::path(value != nullptr ? value : "");
  };
  if (auto folder = variable("INGOT_CACHE_DIR"); !folder.empty()) return folder;
  if (const auto folder = variable("XDG_CACHE_HOME"); !folder.empty()) return folder / "ingot";
  return variable("HOME") / ".cache" / "ingot";
}

}  // namespace ingot
