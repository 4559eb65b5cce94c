#include "io/remote.h"

#include <algorithm>
#include <mutex>
#include <string_view>
#include <utility>

#include "io/read_error.h"

namespace whynan::io {
namespace {

constexpr std::string_view kRoot = "/.url/";
constexpr std::string_view kAfterScheme = "://";
constexpr std::string_view kBeforeHost = "/=";
constexpr std::uint64_t kFirstWindow = std::uint64_t{64} << 10;
constexpr std::uint64_t kLargestWindow = std::uint64_t{16} << 20;

struct Mounted {
  const Mount* mount;
  Storage* storage;
  std::string host;
};

struct Mounts {
  std::mutex mutex;
  std::vector<Mounted> all;
};

Mounts& mounts() {
  static Mounts instance;
  return instance;
}

// With its scheme: "s3://bucket".
std::string host_of(const std::string& url) {
  return url.substr(0, url.find('/', url.find(kAfterScheme) + kAfterScheme.size()));
}

}  // namespace

Mount::Mount(Storage& storage, const std::vector<std::string>& urls) {
  const std::scoped_lock lock(mounts().mutex);
  for (const std::string& url : urls) {
    if (is_url(url)) mounts().all.push_back({this, &storage, host_of(url)});
  }
}

Mount::~Mount() {
  const std::scoped_lock lock(mounts().mutex);
  std::erase_if(mounts().all, [&](const Mounted& mounted) { return mounted.mount == this; });
}

bool is_url(const std::string& text) {
  const std::size_t end = text.find(kAfterScheme);
  return end != std::string::npos && end > 0 && text.find('/') > end;
}

std::filesystem::path path_of(const std::string& url) {
  if (!is_url(url)) return url;
  std::string path = url;
  path.replace(path.find(kAfterScheme), kAfterScheme.size(), kBeforeHost);
  return path.insert(0, kRoot);
}

std::optional<std::string> url_of(const std::filesystem::path& path) {
  if (is_url(path.native())) return path.native();
  if (!path.native().starts_with(kRoot)) return {};
  // An object store has no `.` and `..`.
  const bool has_dots = std::ranges::any_of(
      path, [](const std::filesystem::path& part) { return part == "." || part == ".."; });
  std::string url = has_dots ? path.lexically_normal() : path;
  if (!url.starts_with(kRoot)) return {};
  url.erase(0, kRoot.size());
  const std::size_t end = url.find('/');
  if (end == std::string::npos || url.compare(end, kBeforeHost.size(), kBeforeHost) != 0) return {};
  return url.replace(end, kBeforeHost.size(), kAfterScheme);
}

std::optional<Remote> remote_of(const std::filesystem::path& path) {
  std::optional<std::string> url = url_of(path);
  if (!url) return {};
  const std::scoped_lock lock(mounts().mutex);
  const auto mounted = std::ranges::find(mounts().all, host_of(*url), &Mounted::host);
  if (mounted == mounts().all.end()) return {};
  return Remote{*mounted->storage, std::move(*url)};
}

struct RemoteFile::Window {
  std::mutex mutex;
  std::uint64_t start = 0;
  std::string bytes;
};

RemoteFile::RemoteFile(Remote remote)
    : remote_(std::move(remote)), window_(std::make_unique<Window>()) {
  const auto entry = remote_.storage.find(remote_.url);
  if (!entry || entry->is_folder) {
    throw ReadError(ReadError::Kind::kUnchecked, "there is no such file");
  }
  size_ = entry->size;
}

RemoteFile::~RemoteFile() = default;

std::size_t RemoteFile::read(std::uint64_t offset, std::span<char> buffer) {
  if (offset >= size_ || buffer.empty()) return 0;
  Window& window = *window_;
  const std::scoped_lock lock(window.mutex);
  const std::uint64_t end = window.start + window.bytes.size();
  if (offset < window.start || offset >= end) {
    const std::uint64_t ahead = offset == end ? window.bytes.size() * 4 : 0;
    const std::uint64_t wanted = std::min(
        size_ - offset,
        std::clamp<std::uint64_t>(std::max(ahead, buffer.size()), kFirstWindow, kLargestWindow));
    window.bytes = remote_.storage.read(remote_.url, offset, wanted);
    window.start = offset;
    if (window.bytes.size() != wanted) {
      window.bytes.clear();
      throw ReadError(ReadError::Kind::kUnchecked, "the file changed while it was read");
    }
  }
  return window.bytes.copy(buffer.data(), buffer.size(), offset - window.start);
}

}  // namespace whynan::io
