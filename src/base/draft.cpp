#include "base/draft.h"

#include <fcntl.h>
#include <linux/limits.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <utility>

#include "base/check.h"
#include "base/hash.h"

namespace ingot {
namespace {

namespace fs = std::filesystem;

bool is_name_of(const fs::path& name, int descriptor) {
  struct stat named = {};
  struct stat opened = {};
  return lstat(name.c_str(), &named) == 0 && fstat(descriptor, &opened) == 0 &&
         named.st_dev == opened.st_dev && named.st_ino == opened.st_ino;
}

/// Returns whether it did.
bool remove_if_abandoned(const fs::path& draft) {
  const int descriptor = open(draft.c_str(), O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  if (descriptor < 0) return false;
  const bool is_removed = flock(descriptor, LOCK_EX | LOCK_NB) == 0 && is_name_of(draft, descriptor) &&
                          unlink(draft.c_str()) == 0;
  close(descriptor);
  return is_removed;
}

}  // namespace

std::vector<fs::path> link_chain(const fs::path& path) {
  constexpr std::size_t most_links = 40;  // Linux follows no more.
  std::vector chain = {path};
  for (std::error_code error; chain.size() <= most_links;) {
    const fs::path target = fs::read_symlink(chain.back(), error);
    if (error) break;
    chain.push_back(chain.back().parent_path() / target);
  }
  return chain;
}

void write_streamed(const fs::path& path, const ByteSource& contents) {
  std::error_code error;
  if (!path.has_filename() || fs::is_directory(path, error))
    fail<FileError>("cannot write '{}': it names a folder, not a file", path);
  if (!fs::is_other(path, error)) return Draft(path, contents).publish();
  std::ofstream stream(path, std::ios::binary);
  contents([&](std::string_view piece) { stream.write(piece.data(), std::ssize(piece)); });
  stream.close();
  if (stream.fail()) fail<FileError>("cannot write '{}': {}", path, std::strerror(errno));
}

Draft::Draft(const fs::path& path) : path_(path), file_("." / link_chain(path).back()) {}

// It delegates so that the destructor runs if it throws.
Draft::Draft(const fs::path& path, const ByteSource& contents, const fs::path& sibling) : Draft(path) {
  // The kernel refuses a cycle of links, and a stranger's link in a shared folder such as /tmp.
  struct stat status = {};
  const bool replaces = stat(path.c_str(), &status) == 0;
  require(replaces || errno == ENOENT);
  if (replaces && !S_ISREG(status.st_mode))
    fail<FileError>("cannot write '{}': it is not a regular file", path);
  std::error_code ignored;
  fs::create_directories(file_.parent_path(), ignored);

  const bool has_original = replaces || fs::is_regular_file(sibling, ignored);
  open_draft(has_original);
  contents([&](std::string_view piece) {
    while (!piece.empty()) {
      const ssize_t count = write(descriptor_, piece.data(), piece.size());
      require(count >= 0 || errno == EINTR);
      if (count > 0) piece.remove_prefix(count);
    }
  });
  // NFS reports a failed write at the next close, and the lock must outlast that.
  const int copy = fcntl(descriptor_, F_DUPFD_CLOEXEC, 0);
  require(copy >= 0 && close(copy) == 0);
  if (has_original) copy_permissions(replaces ? file_ : sibling);
}

Draft::~Draft() {
  if (!name_.empty()) unlink(name_.c_str());
  if (descriptor_ >= 0) close(descriptor_);
}

void Draft::require(bool holds) const {
  if (!holds) fail<FileError>("cannot write '{}': {}", path_, std::strerror(errno));
}

template <class Take>
void Draft::take_name(Take take) {
  // The file's own name may be too long to add to.
  const std::string stem = digest(file_.filename().native()).substr(0, 16);
  for (int number = 0; name_.empty();) {
    fs::path name = file_.parent_path() / text(".{}-{}.draft", stem, number);
    if (take(name)) {
      name_ = std::move(name);
    } else {
      require(errno == EEXIST);
      if (!remove_if_abandoned(name)) ++number;
    }
  }
}

void Draft::open_draft(bool is_private) {
  const mode_t mode = is_private ? 0600 : 0666;
  // A nameless file gets its name through /proc.
  if (access("/proc/self/fd", X_OK) == 0)
    descriptor_ = open(file_.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
  if (descriptor_ >= 0) {
    flock(descriptor_, LOCK_EX);
    return;
  }
  take_name([&](const fs::path& name) {
    descriptor_ = open(name.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
    if (descriptor_ < 0) return false;
    while (flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) {
    }
    if (is_name_of(name, descriptor_)) return true;
    // Another writer took it for abandoned before it was locked.
    close(std::exchange(descriptor_, -1));
    errno = EEXIST;
    return false;
  });
}

void Draft::copy_permissions(const fs::path& original) const {
  struct stat status = {};
  require(stat(original.c_str(), &status) == 0);
  // Only root may give a file away, and others only to a group of their own.
  const bool keeps_group = fchown(descriptor_, status.st_uid, status.st_gid) == 0 ||
                           fchown(descriptor_, static_cast<uid_t>(-1), status.st_gid) == 0;
  constexpr const char* access_list = "system.posix_acl_access";
  std::string entries(XATTR_SIZE_MAX, '\0');
  const ssize_t size = getxattr(original.c_str(), access_list, entries.data(), entries.size());
  fremovexattr(descriptor_, access_list);  // One that the folder has passed on.
  const bool keeps_access =
      keeps_group && (size < 0 || fsetxattr(descriptor_, access_list, entries.data(), size, 0) == 0);
  // The group's bits would now admit other people, so they give no more than everyone has.
  const mode_t group_limit = keeps_access ? S_IRWXG : (status.st_mode & S_IRWXO) << 3;
  // A file system without modes refuses this, and then the draft is as private as it can be.
  fchmod(descriptor_, status.st_mode & (S_IRWXU | group_limit | S_IRWXO));
}

void Draft::publish() {
  if (name_.empty()) {
    const std::string self = text("/proc/self/fd/{}", descriptor_);
    const auto link_as = [&](const fs::path& name) {
      return linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
    };
    // Only a rename replaces a file.
    if (link_as(file_)) return;
    take_name(link_as);
  }
  require(std::rename(name_.c_str(), file_.c_str()) == 0);
  name_.clear();
}

}  // namespace ingot
