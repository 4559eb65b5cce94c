#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

// Files behind URLs. Inside whynan each has an absolute path, `/.url/s3/=bucket/key`, so that
// folders, neighbours and relative names work as they do for local files.
namespace whynan::io {

// What a library such as fsspec offers. It is called on any thread, and throws `ReadError`.
class Storage {
 public:
  struct Entry {
    std::string name;  // The last part of its URL.
    bool is_folder = false;
    std::uint64_t size = 0;
  };

  virtual ~Storage() = default;
  virtual std::optional<Entry> find(const std::string& url) = 0;
  virtual std::vector<Entry> list(const std::string& url) = 0;
  virtual std::vector<std::string> glob(const std::string& url) = 0;
  // Fewer than `size` bytes only if the file ends before.
  virtual std::string read(const std::string& url, std::uint64_t offset, std::uint64_t size) = 0;
};

// While it lives, the hosts or buckets of `urls` can be read. No others ever are, so a file that
// whynan inspects cannot make it call anywhere.
class Mount {
 public:
  Mount(Storage& storage, const std::vector<std::string>& urls);
  ~Mount();
  Mount(const Mount&) = delete;
  Mount& operator=(const Mount&) = delete;
};

bool is_url(const std::string& text);
// Any other path stays as it is.
std::filesystem::path path_of(const std::string& url);
// None for a local path.
std::optional<std::string> url_of(const std::filesystem::path& path);

struct Remote {
  Storage& storage;
  std::string url;
};

// None for a local path, and for a URL that is not mounted.
std::optional<Remote> remote_of(const std::filesystem::path& path);

// Reads ahead, the more the longer it is read in order, as each request costs a round trip.
class RemoteFile {
 public:
  explicit RemoteFile(Remote remote);
  ~RemoteFile();

  std::uint64_t size() const { return size_; }
  // As `pread`: 0 at the end.
  std::size_t read(std::uint64_t offset, std::span<char> buffer);

 private:
  struct Window;

  Remote remote_;
  std::uint64_t size_ = 0;
  std::unique_ptr<Window> window_;
};

}  // namespace whynan::io
