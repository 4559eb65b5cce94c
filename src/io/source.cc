#include "io/source.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <limits>
#include <system_error>

#include "io/read_error.h"
#include "io/remote.h"

namespace whynan::io {
namespace {

[[noreturn]] void fail() {
  throw ReadError(ReadError::Kind::kUnchecked, std::generic_category().message(errno));
}

class FileSource : public Source {
 public:
  // Without O_NONBLOCK, opening a pipe that an annotation names as its image would wait for ever.
  explicit FileSource(const std::filesystem::path& path)
      : descriptor_(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor_ < 0) fail();
  }
  ~FileSource() override { ::close(descriptor_); }
  FileSource(const FileSource&) = delete;
  FileSource& operator=(const FileSource&) = delete;

  std::size_t read(std::span<char> buffer) override {
    std::size_t filled = 0;
    while (filled < buffer.size()) {
      const ssize_t count = ::read(descriptor_, buffer.data() + filled, buffer.size() - filled);
      if (count == 0) break;
      if (count < 0 && errno != EINTR) fail();
      filled += static_cast<std::size_t>(std::max<ssize_t>(count, 0));
    }
    return filled;
  }

 private:
  int descriptor_;
};

class RemoteSource : public Source {
 public:
  explicit RemoteSource(Remote remote) : file_(std::move(remote)) {}

  std::size_t read(std::span<char> buffer) override {
    std::size_t filled = 0;
    while (const std::size_t count = file_.read(offset_, buffer.subspan(filled))) {
      offset_ += count;
      filled += count;
    }
    return filled;
  }

 private:
  RemoteFile file_;
  std::uint64_t offset_ = 0;
};

class MemorySource : public Source {
 public:
  explicit MemorySource(std::string_view bytes) : rest_(bytes) {}

  std::size_t read(std::span<char> buffer) override {
    const std::size_t count = rest_.copy(buffer.data(), buffer.size());
    rest_.remove_prefix(count);
    return count;
  }

 private:
  std::string_view rest_;
};

}  // namespace

SourcePtr open_file(const std::filesystem::path& path) {
  if (auto remote = remote_of(path)) return std::make_unique<RemoteSource>(std::move(*remote));
  return std::make_unique<FileSource>(path);
}

SourcePtr open_memory(std::string_view bytes) { return std::make_unique<MemorySource>(bytes); }

std::string read_up_to(Source& source, std::size_t limit) {
  constexpr std::size_t kFirstPiece = std::size_t{64} << 10;
  constexpr std::size_t kLargestPiece = std::size_t{16} << 20;
  std::string bytes;
  while (bytes.size() < limit) {
    const std::size_t have = bytes.size();
    const std::size_t piece = std::min(limit - have, std::clamp(have, kFirstPiece, kLargestPiece));
    bytes.resize(have + piece);
    const std::size_t count = source.read(std::span(bytes).subspan(have));
    bytes.resize(have + count);
    // A short read is not yet the end: a damaged stream throws on the next.
    if (count == 0) break;
  }
  return bytes;
}

std::string read_all(Source& source) {
  return read_up_to(source, std::numeric_limits<std::size_t>::max());
}

}  // namespace whynan::io
