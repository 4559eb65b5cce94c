#include "io/files.h"

#include "io/remote.h"

namespace whynan::io {

namespace fs = std::filesystem;

bool is_there(const fs::path& path) {
  if (const auto remote = remote_of(path)) return remote->storage.find(remote->url).has_value();
  std::error_code ignored;
  return fs::exists(path, ignored);
}

bool is_file(const fs::path& path) {
  if (const auto remote = remote_of(path)) {
    const auto entry = remote->storage.find(remote->url);
    return entry && !entry->is_folder;
  }
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

bool is_folder(const fs::path& path) {
  if (const auto remote = remote_of(path)) {
    const auto entry = remote->storage.find(remote->url);
    return entry && entry->is_folder;
  }
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

std::uint64_t size_of(const fs::path& path) {
  if (const auto remote = remote_of(path)) {
    const auto entry = remote->storage.find(remote->url);
    return entry ? entry->size : 0;
  }
  std::error_code error;
  const std::uint64_t size = fs::file_size(path, error);
  return error ? 0 : size;
}

void for_each_in(const fs::path& folder, const std::function<bool(const fs::path&)>& visit) {
  if (const auto remote = remote_of(folder)) {
    for (const Storage::Entry& entry : remote->storage.list(remote->url)) {
      if (!visit(folder / entry.name)) return;
    }
    return;
  }
  std::error_code error;
  fs::directory_iterator next(folder.empty() ? "." : folder, error);
  while (!error && next != fs::directory_iterator() && visit(next->path())) next.increment(error);
}

}  // namespace whynan::io
