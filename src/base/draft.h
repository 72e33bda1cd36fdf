#pragma once

#include <filesystem>
#include <functional>
#include <string_view>
#include <vector>

namespace ingot {

/// The files that opening `path` passes through: itself, then what each symbolic link names. The last need
/// not exist.
std::vector<std::filesystem::path> link_chain(const std::filesystem::path& path);

using ByteSink = std::function<void(std::string_view)>;
/// Gives a file's contents to the sink, piece by piece.
using ByteSource = std::function<void(const ByteSink&)>;

/// `write_file`, for contents that are never whole in memory.
void write_streamed(const std::filesystem::path& path, const ByteSource& contents);

/// The next contents of a regular file, which nobody sees until they are published, whole. It has no name
/// until then, so a killed process leaves nothing. On a file system that lacks nameless files it has a hidden
/// name, and the next Draft of the same file removes an abandoned one. Failures throw a FileError.
class Draft {
 public:
  /// Follows links, and makes the folder if it is missing. The file keeps its owner and permissions; a new
  /// one takes those of `sibling`, if that exists.
  Draft(const std::filesystem::path& path, const ByteSource& contents,
        const std::filesystem::path& sibling = {});
  Draft(const std::filesystem::path& path, std::string_view contents,
        const std::filesystem::path& sibling = {})
      : Draft(path, [&](const ByteSink& write) { write(contents); }, sibling) {}
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  void publish();

 private:
  explicit Draft(const std::filesystem::path& path);

  void require(bool holds) const;
  void open_draft(bool is_private);
  /// Offers `take` one hidden name after another, until it succeeds or fails for a cause other than EEXIST.
  template <class Take>
  void take_name(Take take);
  void copy_permissions(const std::filesystem::path& original) const;

  /// As the caller gave it, and where that leads.
  std::filesystem::path path_;
  std::filesystem::path file_;
  /// Empty while the draft has none.
  std::filesystem::path name_;
  /// Locked, which shows that the draft is not abandoned.
  int descriptor_ = -1;
};

}  // namespace ingot
