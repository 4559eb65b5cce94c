#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "io/source.h"

namespace whynan::formats {

// A file that is read at any offset. It is not mapped, as a running job may cut it short.
// Throws `io::ReadError`.
class PlainFile {
 public:
  explicit PlainFile(const std::filesystem::path& path);
  ~PlainFile();
  PlainFile(const PlainFile&) = delete;
  PlainFile& operator=(const PlainFile&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::uint64_t size() const { return size_; }
  bool holds(std::uint64_t offset, std::uint64_t size) const {
    return offset <= size_ && size <= size_ - offset;
  }
  // Throws if the file is too short for these bytes.
  void require(std::uint64_t offset, std::uint64_t size) const;
  void read(std::uint64_t offset, std::span<char> buffer) const;
  std::string bytes(std::uint64_t offset, std::uint64_t size) const;
  // The file must outlive the source.
  io::SourcePtr open(std::uint64_t offset, std::uint64_t size) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  std::uint64_t size_ = 0;
};

// The first 8 bytes at most, as a little-endian number.
std::uint64_t little_endian(std::string_view bytes);

// `name`, which a file in `folder` gives, as a path. Empty if its text leads out of the folder.
std::filesystem::path path_within(const std::filesystem::path& folder, const std::string& name);

}  // namespace whynan::formats
