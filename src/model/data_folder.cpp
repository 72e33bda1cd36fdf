#include "model/data_folder.h"

#include <algorithm>

#include "base/check.h"
#include "base/draft.h"

namespace ingot {
namespace {

namespace fs = std::filesystem;

bool holds(const fs::path& folder, const fs::path& file) {
  return !folder.empty() && std::ranges::mismatch(folder, file).in1 == folder.end();
}

}  // namespace

DataFolder DataFolder::given(const fs::path& folder) {
  DataFolder result;
  if (folder.empty()) return result;
  std::error_code absent;
  result.folders_ = {folder};
  result.allowed_ = {fs::canonical(folder, absent)};
  return result;
}

DataFolder DataFolder::of_file(const fs::path& file) {
  DataFolder result;
  for (const fs::path& link : link_chain(file)) {
    std::error_code absent;
    const fs::path& folder = result.folders_.emplace_back(link.has_parent_path() ? link.parent_path() : ".");
    const fs::path real = result.allowed_.emplace_back(fs::canonical(folder, absent));
    // In a Hugging Face cache, the files of REPOSITORY/blobs may link on to a store that all repositories
    // share, even if the model's own file does not.
    const fs::path store = real.parent_path().parent_path() / "blobs";
    if (real.filename() == "blobs" && fs::exists(store / ".huggingface-shared-blobs", absent))
      result.allowed_.push_back(store);
  }
  return result;
}

fs::path DataFolder::resolve(const std::string& location) const {
  const fs::path relative = fs::path(location).lexically_normal();
  if (relative.is_absolute() || *relative.begin() == ".." || location.find('\0') != std::string::npos)
    fail<ModelError>("its external data is at '{}', which is outside the model's folder", location);
  if (folders_.empty())
    fail<FileError>("it is in '{}', but the model came with no folder; give the model's path instead",
                    relative);
  std::error_code error;
  fs::path file = folders_.front() / relative;
  if (!fs::exists(file, error) && fs::exists(folders_.back() / relative, error))
    file = folders_.back() / relative;
  const fs::path real = fs::canonical(file, error);
  if (error) fail<FileError>("cannot open '{}': {}", file, error.message());
  if (std::ranges::none_of(allowed_, [&](const fs::path& folder) { return holds(folder, real); })) {
    fail<ModelError>(
        "its external data '{}' links to '{}', which is outside the model's folder; if that is meant, put "
        "the "
        "model beside its data",
        file, real);
  }
  return file;
}

}  // namespace ingot
