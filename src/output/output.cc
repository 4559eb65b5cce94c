#include "output/output.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <vector>

#include "io/read_error.h"

namespace whynan::output {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail() { throw io::WriteError(std::generic_category().message(errno)); }

bool is_stream(Kind kind, const fs::path& target) {
  std::error_code ignored;
  const fs::file_status status = fs::status(target, ignored);
  return (kind == Kind::kReport || kind == Kind::kPage) &&
         (fs::is_fifo(status) || fs::is_character_file(status));
}

// A link stays, and the file that it leads to is the target.
fs::path behind_links(fs::path path) {
  constexpr int kMostLinks = 40;
  std::error_code ignored;
  for (int links = 0; fs::is_symlink(path, ignored); ++links) {
    if (links == kMostLinks) throw io::WriteError(std::generic_category().message(ELOOP));
    path = path.parent_path() / fs::read_symlink(path, ignored);
  }
  return path;
}

bool is_open_as(int descriptor, const struct stat& file) {
  struct stat status{};
  return ::fstat(descriptor, &status) == 0 && status.st_dev == file.st_dev &&
         status.st_ino == file.st_ino;
}

// Throws unless the name is free or may be taken over, and says whether something is there.
bool judge(Kind kind, const fs::path& target) try {
  if (!target.has_filename()) throw io::WriteError("it is a folder");
  struct stat status{};
  if (::lstat(target.c_str(), &status) != 0) {
    if (errno != ENOENT) fail();
    return false;
  }
  if (kind == Kind::kCopy) {
    throw io::WriteError(
        fmt::format("{} exists, and a copy replaces nothing", target.filename().native()));
  }
  if (S_ISDIR(status.st_mode)) throw io::WriteError("it is a folder");
  if (!S_ISREG(status.st_mode)) throw io::WriteError("it is no regular file");
  if (is_open_as(STDOUT_FILENO, status) || is_open_as(STDERR_FILENO, status)) {
    throw io::WriteError("the command's own output goes there");
  }
  if (status.st_size > 0 && !is_of_kind(target, kind)) {
    throw io::WriteError(fmt::format("it exists, and is not a {} of whynan's", name_of(kind)));
  }
  if ((status.st_mode & S_IWUSR) == 0 || ::access(target.c_str(), W_OK) != 0) {
    throw io::WriteError("it is read-only");
  }
  return true;
} catch (const io::ReadError& error) {
  throw io::WriteError(error.what());
}

void deny(const fs::path& path, fs::perms denied) {
  if ((fs::status(path).permissions() & denied) == fs::perms::none) return;
  std::error_code error;
  fs::permissions(path, denied, fs::perm_options::remove, error);
  // A file system without modes, such as FAT, gives every file the same.
  if (error && error != std::errc::operation_not_permitted &&
      error != std::errc::operation_not_supported && error != std::errc::function_not_supported) {
    throw io::WriteError(error.message());
  }
}

// A full disk may show only now.
void flush_to_disk(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail();
  const int status = fs::is_directory(path) ? ::syncfs(descriptor) : ::fsync(descriptor);
  const int reason = errno;
  ::close(descriptor);
  errno = reason;
  if (status != 0 && reason != EINVAL && reason != ENOSYS) fail();
}

void move_into_place(Kind kind, const fs::path& made, const fs::path& target) {
  if (::renameat2(AT_FDCWD, made.c_str(), AT_FDCWD, target.c_str(), RENAME_NOREPLACE) == 0) return;
  // Some network file systems do not know the flag.
  if (errno != EEXIST && errno != EINVAL && errno != ENOSYS) fail();
  judge(kind, target);
  if (std::rename(made.c_str(), target.c_str()) != 0) fail();
}

}  // namespace

std::string refusal(Kind kind, const fs::path& target, std::string_view reason) {
  return fmt::format("cannot write the {} to '{}': {}", name_of(kind), target.native(), reason);
}

void require_writable(Kind kind, const fs::path& target) {
  if (is_stream(kind, target)) return;
  const Draft trial(kind, target);
}

void write(Kind kind, const fs::path& target, std::string_view bytes, const Sources& sources) {
  if (is_stream(kind, target)) {
    std::ofstream stream(target, std::ios::binary);
    if (!(stream << bytes << std::flush)) fail();
    return;
  }
  const Draft draft(kind, target);
  const io::SinkPtr sink = io::create_file(draft.path());
  sink->write(bytes);
  sink->finish();
  draft.publish(sources);
}

Draft::Draft(Kind kind, const fs::path& target)
    : kind_(kind), target_(kind == Kind::kCopy ? target : behind_links(target)) {
  judge(kind_, target_);
  std::string folder = target_.parent_path() / ".whynan-XXXXXX";
  if (::mkdtemp(folder.data()) == nullptr) fail();
  path_ = folder / target_.filename();
}

Draft::~Draft() {
  std::error_code ignored;
  fs::remove_all(path_.parent_path(), ignored);
}

void Draft::publish(Sources sources) const try {
  if (kind_ == Kind::kState) mark_state(path_);
  // The target itself comes last, so whoever sees it finds the rest.
  const fs::path folder = path_.parent_path();
  std::vector<fs::path> made;
  for (const fs::path& each : fs::directory_iterator(folder)) {
    if (each != path_) made.push_back(each);
  }
  made.push_back(path_);
  const auto place_of = [&](const fs::path& each) {
    return target_.parent_path() / each.filename();
  };
  for (const fs::path& each : made) {
    if (judge(kind_, place_of(each)) && sources) sources->push_back(place_of(each));
  }

  const fs::perms denied = denied_permissions(sources, folder);
  for (const fs::path& each : fs::recursive_directory_iterator(folder)) deny(each, denied);
  for (const fs::path& each : made) flush_to_disk(each);
  for (const fs::path& each : made) move_into_place(kind_, each, place_of(each));
} catch (const fs::filesystem_error& error) {
  throw io::WriteError(error.code().message());
} catch (const io::ReadError& error) {
  throw io::WriteError(error.what());
}

}  // namespace whynan::output
