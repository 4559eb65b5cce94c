#include "io/staging.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

#include "io/sink.h"

namespace whynan::io {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail() { throw WriteError(std::generic_category().message(errno)); }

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

}  // namespace

Staging::Staging(const fs::path& target) {
  std::string name = target.parent_path() / ".whynan-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) fail();
  folder_ = name;
}

Staging::~Staging() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

void publish(const fs::path& staged, const fs::path& target) {
  flush_to_disk(staged);
  if (::renameat2(AT_FDCWD, staged.c_str(), AT_FDCWD, target.c_str(), RENAME_NOREPLACE) == 0)
    return;
  // Some network file systems do not know the flag.
  if (errno != EINVAL && errno != ENOSYS) fail();
  std::error_code ignored;
  if (fs::exists(fs::symlink_status(target, ignored))) throw WriteError("it exists");
  if (std::rename(staged.c_str(), target.c_str()) != 0) fail();
}

void replace_file(const fs::path& target, std::string_view bytes) {
  std::error_code ignored;
  if (fs::exists(target, ignored) && !fs::is_regular_file(target, ignored)) {
    std::ofstream stream(target, std::ios::binary);
    if (!(stream << bytes << std::flush)) fail();
    return;
  }
  const Staging staging(target);
  const fs::path staged = staging.folder() / "file";
  const SinkPtr sink = create_file(staged);
  sink->write(bytes);
  sink->finish();
  if (std::rename(staged.c_str(), target.c_str()) != 0) fail();
}

}  // namespace whynan::io
