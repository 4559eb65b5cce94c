#include "formats/byte_cursor.h"

#include <fmt/core.h>

#include <algorithm>

#include "io/read_error.h"

namespace whynan::formats {

std::size_t ByteCursor::pull(std::span<char> buffer) {
  if (left_ == 0) return 0;
  const std::size_t size =
      source_.read(buffer.first(std::min<std::uint64_t>(buffer.size(), left_)));
  left_ -= size;
  return size;
}

void ByteCursor::fail(std::uint64_t missing) const {
  throw io::ReadError(
      io::ReadError::Kind::kTruncated,
      fmt::format("the data ends at byte {}, at least {} too early", offset_, missing));
}

int ByteCursor::peek() {
  if (ahead_.empty()) ahead_ = std::span(buffer_).first(pull(buffer_));
  return ahead_.empty() ? -1 : static_cast<unsigned char>(ahead_.front());
}

std::size_t ByteCursor::read(std::span<char> buffer) {
  std::size_t done = 0;
  while (done < buffer.size()) {
    if (ahead_.empty() && buffer.size() - done >= buffer_.size()) {
      done += pull(buffer.subspan(done));
      break;
    }
    if (peek() < 0) break;
    const std::size_t size = std::min(ahead_.size(), buffer.size() - done);
    std::copy_n(ahead_.data(), size, buffer.data() + done);
    ahead_ = ahead_.subspan(size);
    done += size;
  }
  offset_ += done;
  return done;
}

std::uint64_t ByteCursor::number(int bytes) {
  std::uint64_t value = 0;
  for (int at = 0; at < bytes; ++at) {
    const int byte = peek();
    if (byte < 0) fail(bytes - at);
    value |= static_cast<std::uint64_t>(byte) << (8 * at);
    ahead_ = ahead_.subspan(1);
    ++offset_;
  }
  return value;
}

std::string ByteCursor::take(std::uint64_t bytes) {
  constexpr std::uint64_t kStep = 1 << 20;
  std::string taken;
  while (taken.size() < bytes) {
    const std::size_t had = taken.size();
    taken.resize(had + std::min(bytes - had, kStep));
    const std::size_t has = had + read(std::span(taken).subspan(had));
    if (has < taken.size()) fail(bytes - has);
  }
  return taken;
}

void ByteCursor::skip(std::uint64_t bytes) {
  std::string scratch(std::min<std::uint64_t>(bytes, 1 << 18), '\0');
  while (bytes > 0) {
    const std::size_t size = read({scratch.data(), std::min<std::uint64_t>(bytes, scratch.size())});
    if (size == 0) fail(bytes);
    bytes -= size;
  }
}

}  // namespace whynan::formats
