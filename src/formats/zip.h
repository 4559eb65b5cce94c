#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "io/source.h"

namespace whynan::formats {

bool is_zip(std::string_view head);
// The name of the member that is stored first; empty if `head` does not hold it.
std::string_view first_zip_member(std::string_view head);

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
  explicit ZipArchive(const std::filesystem::path& path);
  const std::vector<ZipMember>& members() const { return members_; }
  // The archive must outlive the source. The checksum is compared when the last byte is read.
  io::SourcePtr open(const ZipMember& member, bool checks_sum = true);

 private:
  std::ifstream file_;
  std::vector<ZipMember> members_;
};

}  // namespace whynan::formats
