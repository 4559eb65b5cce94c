#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "io/plain_file.h"
#include "io/read_error.h"
#include "io/source.h"

namespace whynan::formats {

bool is_zip(std::string_view head);
// The name of the member that is stored first; empty if `head` does not hold it.
std::string_view first_zip_member(std::string_view head);

class ChecksumError : public io::ReadError {
 public:
  explicit ChecksumError(const std::string& tensor = {})
      : ReadError(Kind::kCorrupt, tensor.empty() ? "the zip member does not match its checksum"
                                                 : "`" + tensor + "` does not match its checksum"),
        tensor(tensor) {}

  std::string tensor;
};

struct ZipMember {
  std::string name{};
  std::uint64_t size = 0;  // Inflated.
  bool is_deflated = false;
  bool is_readable = true;  // Neither encrypted, nor compressed in another way.
  std::uint64_t stored_size = 0;
  std::uint64_t header_offset = 0;
  std::uint64_t checksum = 0;
};

// Goes by the central directory, with Zip64. Throws `io::ReadError`. Debian 12's minizip is of no
// use here: it ignores the 64-bit sizes and offsets of members.
class ZipArchive {
 public:
  // The archive may be a part of the file.
  explicit ZipArchive(const std::filesystem::path& path, std::uint64_t begin = 0,
                      std::uint64_t size = UINT64_MAX);
  const std::vector<ZipMember>& members() const { return members_; }
  // The archive must outlive the source. The checksum is compared when the last byte is read.
  io::SourcePtr open(const ZipMember& member, bool checks_sum = true);
  const std::filesystem::path& path() const { return file_.path(); }
  // Where the member's bytes begin in the file. All of them are there.
  std::uint64_t start_of(const ZipMember& member);

 private:
  io::PlainFile file_;
  std::vector<ZipMember> members_;
};

}  // namespace whynan::formats
