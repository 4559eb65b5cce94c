#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <string>

#include "io/source.h"

namespace whynan::formats {

// Reads forwards in small steps, and knows where it is. It takes at most `limit` bytes from
// `source`. Asking for more than there is throws a `ReadError` of the kind `kTruncated`.
class ByteCursor : public io::Source {
 public:
  explicit ByteCursor(io::Source& source,
                      std::uint64_t limit = std::numeric_limits<std::uint64_t>::max())
      : source_(source), left_(limit) {}

  // The one call that may come up short.
  std::size_t read(std::span<char> buffer) override;
  // The next byte, or -1 at the end.
  int peek();
  // Unsigned and little-endian.
  std::uint64_t number(int bytes);
  std::string take(std::uint64_t bytes);
  void skip(std::uint64_t bytes);
  std::uint64_t offset() const { return offset_; }

 private:
  std::size_t pull(std::span<char> buffer);
  [[noreturn]] void fail(std::uint64_t missing) const;

  io::Source& source_;
  std::uint64_t left_;
  std::uint64_t offset_ = 0;
  std::array<char, 4096> buffer_{};
  std::span<char> ahead_{};
};

}  // namespace whynan::formats
