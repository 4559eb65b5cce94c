#include "formats/tfrecord.h"

#include <fmt/format.h>
#include <isa-l/crc.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace whynan::formats {
namespace {

using Kind = io::ReadError::Kind;

constexpr std::size_t kLengthBytes = 8;
constexpr std::size_t kCrcBytes = 4;
constexpr std::size_t kHeaderBytes = kLengthBytes + kCrcBytes;
constexpr std::uint64_t kLongestRecord = 0x7fffffff;  // No protocol buffer is longer.
constexpr std::uint64_t kLongestInflated = 0x0fffffff;
constexpr std::size_t kFirstReadBytes = 1 << 16;
constexpr std::size_t kReadBytes = 1 << 20;

std::uint64_t load(std::string_view bytes) {
  std::uint64_t value = 0;
  for (std::size_t i = bytes.size(); i-- > 0;) {
    value = value << 8 | static_cast<unsigned char>(bytes[i]);
  }
  return value;
}

std::string stored(std::uint64_t value, std::size_t width) {
  std::string bytes;
  for (; bytes.size() < width; value >>= 8) bytes.push_back(static_cast<char>(value & 0xff));
  return bytes;
}

std::uint32_t masked_crc(std::string_view bytes) {
  // ISA-L does not write to its argument.
  auto* data = reinterpret_cast<unsigned char*>(const_cast<char*>(bytes.data()));
  const std::uint32_t crc = ~crc32_iscsi(data, static_cast<int>(bytes.size()), 0xffffffff);
  return std::rotr(crc, 15) + 0xa282ead8;
}

void set_damage(Record& record, Kind kind, std::string_view what) {
  const std::string message =
      fmt::format("record {}, at byte {}, {}", record.index, record.offset, what);
  record.damage.emplace(kind, message, std::nullopt, record.index);
}

}  // namespace

bool starts_with_record(std::string_view head) {
  return head.size() >= kHeaderBytes &&
         masked_crc(head.substr(0, kLengthBytes)) == load(head.substr(kLengthBytes, kCrcBytes));
}

void verify(Record& record) {
  if (record.damage) return;
  const std::string_view stated(std::to_address(record.data.end()), kCrcBytes);
  if (masked_crc(record.data) != load(stated)) {
    set_damage(record, Kind::kCorrupt, "has data that fails its checksum");
  }
}

void write_record(std::string_view data, io::Sink& sink) {
  const std::string length = stored(data.size(), kLengthBytes);
  sink.write(length + stored(masked_crc(length), kCrcBytes));
  sink.write(data);
  sink.write(stored(masked_crc(data), kCrcBytes));
}

RecordReader::RecordReader(io::SourcePtr source, bool is_inflated)
    : source_(std::move(source)), longest_(is_inflated ? kLongestInflated : kLongestRecord) {}

std::string_view RecordReader::peek(std::size_t count) {
  while (end_ - start_ < count) {
    if (start_ > 0) std::memmove(buffer_.data(), buffer_.data() + start_, end_ - start_);
    end_ -= start_;
    start_ = 0;
    // The buffer grows with what was really read, never with what a length claims.
    const std::size_t wanted = std::min(kReadBytes, kFirstReadBytes + end_ + offset_);
    buffer_.resize(std::max(buffer_.size(), end_ + wanted));
    const std::size_t added = source_->read({buffer_.data() + end_, wanted});
    if (added == 0) break;
    end_ += added;
  }
  return {buffer_.data() + start_, end_ - start_};
}

void RecordReader::skip(std::size_t count) {
  start_ += count;
  offset_ += static_cast<std::int64_t>(count);
}

bool RecordReader::read(Record& record) {
  for (; is_lost_; skip(1)) {
    const std::string_view rest = peek(kHeaderBytes);
    if (rest.size() < kHeaderBytes) return false;
    // The high half of a real length is 0, which spares nearly all checksums.
    if (load(rest.substr(4, 4)) == 0 && starts_with_record(rest)) break;
  }
  record.offset = offset_;
  const std::string_view header = peek(kHeaderBytes);
  if (header.empty()) return false;
  if (header.size() < kHeaderBytes) {
    set_damage(record, Kind::kTruncated, "is cut short: the file ends inside its header");
    is_finished_ = true;
    return true;
  }
  const std::uint64_t length = load(header.substr(0, kLengthBytes));
  is_lost_ = !starts_with_record(header);
  if (is_lost_) {
    set_damage(record, Kind::kCorrupt, "has a length that fails its checksum");
    return true;
  }
  if (length > longest_) {
    throw io::ReadError(Kind::kUnchecked,
                        fmt::format("it claims over {} MiB", (longest_ + 1) >> 20));
  }
  const std::size_t size = kHeaderBytes + length + kCrcBytes;
  const std::string_view whole = peek(size);
  if (whole.size() < size) {
    set_damage(record, Kind::kTruncated,
               fmt::format("is cut short: only {} of its {} bytes are there", whole.size(), size));
    is_finished_ = true;
    return true;
  }
  record.data = whole.substr(kHeaderBytes, length);
  skip(size);
  return true;
}

std::optional<Record> RecordReader::next() {
  std::optional<Record> record = next_unverified();
  if (record) verify(*record);
  return record;
}

bool RecordReader::holds_next_record() const {
  const std::string_view rest(buffer_.data() + start_, end_ - start_);
  return !is_lost_ && rest.size() >= kHeaderBytes + kCrcBytes &&
         load(rest.substr(0, kLengthBytes)) <= rest.size() - kHeaderBytes - kCrcBytes;
}

bool RecordReader::next_batch(RecordBatch& batch) {
  batch.records.clear();
  // Only the first record may read more, which moves the bytes.
  while (std::optional<Record> record = next_unverified()) {
    batch.records.push_back(std::move(*record));
    if (!holds_next_record()) break;
  }
  buffer_.swap(batch.bytes);
  end_ -= start_;
  buffer_.resize(std::max(buffer_.size(), end_));
  batch.bytes.copy(buffer_.data(), end_, std::exchange(start_, 0));
  return !batch.records.empty();
}

std::optional<Record> RecordReader::next_unverified() {
  if (is_finished_) return {};
  Record record{.index = index_++, .offset = offset_};
  try {
    if (!read(record)) return {};
  } catch (const io::ReadError& error) {
    is_finished_ = true;
    set_damage(record, error.kind, fmt::format("cannot be read: {}", error.what()));
    if (record.damage && error.kind == Kind::kUnchecked) throw io::ReadError(*record.damage);
  }
  return record;
}

}  // namespace whynan::formats
