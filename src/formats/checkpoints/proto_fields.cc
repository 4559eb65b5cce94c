#include "formats/checkpoints/proto_fields.h"

#include <fmt/format.h>

#include <algorithm>

#include "io/read_error.h"

namespace whynan::formats {
namespace {

constexpr std::uint64_t kWindow = 1 << 14;
constexpr std::uint64_t kLongestName = 1 << 12;

[[noreturn]] void fail(std::uint64_t at) {
  throw io::ReadError(io::ReadError::Kind::kCorrupt,
                      fmt::format("the protocol buffer is damaged at byte {}", at));
}

}  // namespace

char ProtoFile::byte(std::uint64_t at) {
  if (at < window_at_ || at - window_at_ >= window_.size()) {
    window_ = file_.bytes(at, at < file_.size() ? std::min(kWindow, file_.size() - at) : 1);
    window_at_ = at;
  }
  return window_[at - window_at_];
}

std::string ProtoFile::bytes(std::uint64_t offset, std::uint64_t size) {
  std::string bytes(size, '\0');
  for (char& each : bytes) each = byte(offset++);
  return bytes;
}

std::string ProtoFile::text(const ProtoField& field) {
  return bytes(field.offset, std::min(field.size, kLongestName));
}

std::uint64_t ProtoFile::varint(std::uint64_t& at) {
  std::uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const char next = byte(at++);
    value |= static_cast<std::uint64_t>(next & 0x7f) << shift;
    if ((next & 0x80) == 0) return value;
  }
  fail(at);
}

ProtoField ProtoFile::field(std::uint64_t& at, const ProtoField& message) {
  using Wire = ProtoField::Wire;
  const std::uint64_t start = at;
  const std::uint64_t key = varint(at);
  ProtoField field{.tag = key >> 3, .wire = static_cast<Wire>(key & 7), .offset = at};
  if (field.wire == Wire::kVarint) {
    field.number = varint(at);
    field.size = at - field.offset;
  } else if (field.wire == Wire::kBytes) {
    field.size = varint(at);
    field.offset = at;
  } else if (field.wire == Wire::kFixed32 || field.wire == Wire::kFixed64) {
    field.size = field.wire == Wire::kFixed32 ? 4 : 8;
  } else {
    fail(start);
  }
  if (message.tag == 0) file_.require(field.offset, field.size);
  const std::uint64_t end = message.offset + message.size;
  if (field.tag == 0 || field.offset > end || field.size > end - field.offset) fail(start);
  at = field.offset + field.size;
  return field;
}

}  // namespace whynan::formats
