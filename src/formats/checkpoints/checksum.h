#pragma once

#include <cstdint>
#include <string_view>

namespace whynan::formats {

// A CRC whose parts can be summed on different threads.
class Checksum {
 public:
  enum class Kind { kNone, kZip, kTensorFlow };

  explicit Checksum(Kind kind) : kind_(kind) {}

  void add(std::string_view bytes);
  // As if the bytes of `next` had been added.
  void append(const Checksum& next);
  // As the format stores it; 0 for `kNone`.
  std::uint32_t value() const;

 private:
  Kind kind_;
  std::uint32_t crc_ = 0;
  std::uint64_t size_ = 0;
};

}  // namespace whynan::formats
