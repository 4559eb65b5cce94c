#include "formats/zip.h"

#include <fmt/core.h>
#include <isa-l/crc.h>
#include <zlib.h>

#include <algorithm>
#include <new>

#include "io/read_error.h"

namespace whynan::formats {
namespace {

using Kind = io::ReadError::Kind;

constexpr std::size_t kLocalHeader = 30, kEntry = 46, kEnd = 22, kLocator = 20, kEnd64 = 56;
constexpr std::uint64_t kSeeZip64 = 0xffffffff;

[[noreturn]] void fail(std::string_view what) {
  throw io::ReadError(Kind::kCorrupt, fmt::format("the zip {} is damaged", what));
}

std::uint64_t number_at(std::string_view bytes, std::size_t at, std::size_t size) {
  if (at + size > bytes.size()) fail("directory");
  std::uint64_t value = 0;
  while (size-- > 0) value = value << 8 | static_cast<unsigned char>(bytes[at + size]);
  return value;
}

void read_at(const io::PlainFile& file, std::uint64_t offset, std::span<char> buffer) {
  if (!file.holds(offset, buffer.size())) {
    throw io::ReadError(Kind::kCorrupt, "the zip directory points beyond the end of the file");
  }
  file.read(offset, buffer);
}

std::string bytes_at(const io::PlainFile& file, std::uint64_t offset, std::size_t size) {
  std::string bytes(size, '\0');
  read_at(file, offset, bytes);
  return bytes;
}

struct Directory {
  std::uint64_t offset, size;
};

Directory find_directory(const io::PlainFile& file, std::uint64_t begin, std::uint64_t size) {
  const std::size_t reach = std::min<std::uint64_t>(size, kLocator + kEnd + 0xffff);
  const std::string tail = bytes_at(file, begin + size - reach, reach);
  // A comment may follow the end record. Data that only looks like one rarely fits the file.
  for (std::size_t after = reach; after >= kEnd; --after) {
    const std::size_t at = after - kEnd;
    if (tail.compare(at, 4, "PK\5\6") != 0) continue;
    std::uint64_t end = size - reach + at;
    Directory directory{number_at(tail, at + 16, 4), number_at(tail, at + 12, 4)};
    if (at >= kLocator && tail.compare(at - kLocator, 4, "PK\6\7") == 0) {
      end = number_at(tail, at - kLocator + 8, 8);
      const std::string record = bytes_at(file, begin + end, kEnd64);
      directory = {number_at(record, 48, 8), number_at(record, 40, 8)};
    }
    if (directory.size <= end && directory.offset == end - directory.size) {
      return {begin + directory.offset, directory.size};
    }
  }
  throw io::ReadError(Kind::kTruncated, "the directory at the end of the zip archive is missing");
}

void apply_zip64(std::string_view extras, ZipMember& member) {
  for (std::size_t at = 0; at + 4 <= extras.size(); at += 4 + number_at(extras, at + 2, 2)) {
    if (number_at(extras, at, 2) != 1) continue;
    for (std::uint64_t* value : {&member.size, &member.stored_size, &member.header_offset}) {
      if (*value != kSeeZip64) continue;
      *value = number_at(extras, at + 4, 8);
      at += 8;
    }
    return;
  }
}

class MemberSource : public io::Source {
 public:
  MemberSource(const io::PlainFile& file, const ZipMember& member, std::uint64_t start,
               bool checks_sum)
      : file_(file), member_(member), start_(start), checks_sum_(checks_sum) {
    if (member.is_deflated && inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  ~MemberSource() override { inflateEnd(&stream_); }
  MemberSource(const MemberSource&) = delete;
  MemberSource& operator=(const MemberSource&) = delete;

  std::size_t read(std::span<char> buffer) override {
    buffer = buffer.first(std::min<std::uint64_t>(buffer.size(), member_.size - given_));
    if (buffer.empty()) return 0;
    member_.is_deflated ? inflate_into(buffer) : take(buffer);
    given_ += buffer.size();
    if (!checks_sum_) return buffer.size();
    checksum_ =
        crc32_gzip_refl(checksum_, reinterpret_cast<const Bytef*>(buffer.data()), buffer.size());
    if (given_ == member_.size && checksum_ != member_.checksum) throw ChecksumError();
    return buffer.size();
  }

 private:
  void take(std::span<char> buffer) {
    if (buffer.size() > member_.stored_size - taken_) fail("member's data");
    read_at(file_, start_ + taken_, buffer);
    taken_ += buffer.size();
  }

  void inflate_into(std::span<char> buffer) {
    while (!buffer.empty()) {
      if (stream_.avail_in == 0) {
        input_.resize(std::min<std::uint64_t>(1 << 16, member_.stored_size - taken_));
        take(input_);
        stream_.next_in = reinterpret_cast<Bytef*>(input_.data());
        stream_.avail_in = static_cast<uInt>(input_.size());
      }
      const auto room = static_cast<uInt>(std::min<std::size_t>(buffer.size(), 1 << 30));
      stream_.next_out = reinterpret_cast<Bytef*>(buffer.data());
      stream_.avail_out = room;
      const int status = inflate(&stream_, Z_NO_FLUSH);
      buffer = buffer.subspan(room - stream_.avail_out);
      if (status != Z_OK && (status != Z_STREAM_END || !buffer.empty())) fail("member's data");
    }
  }

  const io::PlainFile& file_;
  ZipMember member_;
  std::uint64_t start_;
  bool checks_sum_;
  std::uint64_t taken_ = 0, given_ = 0;
  std::uint32_t checksum_ = 0;
  std::string input_;
  z_stream stream_{};
};

}  // namespace

bool is_zip(std::string_view head) {
  return head.starts_with("PK\3\4") || head.starts_with("PK\5\6");
}

std::string_view first_zip_member(std::string_view head) {
  if (!head.starts_with("PK\3\4") || head.size() < kLocalHeader) return {};
  return head.substr(kLocalHeader, number_at(head, 26, 2));
}

ZipArchive::ZipArchive(const std::filesystem::path& path, std::uint64_t begin, std::uint64_t size)
    : file_(path) {
  const std::uint64_t left = file_.size() - begin;
  const Directory directory = find_directory(file_, begin, std::min(size, left));
  for (std::uint64_t at = directory.offset; at < directory.offset + directory.size;) {
    const std::string entry = bytes_at(file_, at, kEntry);
    if (!entry.starts_with("PK\1\2")) fail("directory");
    const std::size_t name_size = number_at(entry, 28, 2);
    const std::string rest = bytes_at(file_, at + kEntry, name_size + number_at(entry, 30, 2));
    const std::uint64_t method = number_at(entry, 10, 2);
    ZipMember member{.name = rest.substr(0, name_size),
                     .size = number_at(entry, 24, 4),
                     .is_deflated = method == Z_DEFLATED,
                     .is_readable = (entry[8] & 1) == 0 && (method == Z_DEFLATED || method == 0),
                     .stored_size = number_at(entry, 20, 4),
                     .header_offset = number_at(entry, 42, 4),
                     .checksum = number_at(entry, 16, 4)};
    apply_zip64(std::string_view(rest).substr(name_size), member);
    member.header_offset += begin;
    members_.push_back(std::move(member));
    at += kEntry + rest.size() + number_at(entry, 32, 2);
  }
}

io::SourcePtr ZipArchive::open(const ZipMember& member, bool checks_sum) {
  if (!member.is_readable) {
    throw io::ReadError(
        Kind::kUnchecked,
        "the zip member is encrypted, or compressed by a method other than deflate");
  }
  return std::make_unique<MemberSource>(file_, member, start_of(member), checks_sum);
}

std::uint64_t ZipArchive::start_of(const ZipMember& member) {
  const std::string header = bytes_at(file_, member.header_offset, kLocalHeader);
  if (!header.starts_with("PK\3\4")) fail("member's header");
  const std::uint64_t start =
      member.header_offset + kLocalHeader + number_at(header, 26, 2) + number_at(header, 28, 2);
  if (!file_.holds(start, member.stored_size)) fail("directory");
  return start;
}

}  // namespace whynan::formats
