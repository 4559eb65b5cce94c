#include "formats/checkpoints/float8.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace whynan::formats {
namespace {

float decode(int byte, Float8 format) {
  const bool has_one_zero = format == Float8::kE4M3Fnuz || format == Float8::kE5M2Fnuz;
  const int fraction_bits = format == Float8::kE4M3 || format == Float8::kE4M3Fnuz ? 3 : 2;
  const int bias = (fraction_bits == 3 ? 7 : 15) + (has_one_zero ? 1 : 0);
  const int magnitude = byte & 0x7f;
  if (has_one_zero ? byte == 0x80 : magnitude > (format == Float8::kE5M2 ? 0x7c : 0x7e)) {
    return std::numeric_limits<float>::quiet_NaN();
  }
  const int exponent = magnitude >> fraction_bits;
  const int digits = magnitude % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
  const float value =
      format == Float8::kE5M2 && magnitude == 0x7c
          ? std::numeric_limits<float>::infinity()
          : std::ldexp(static_cast<float>(digits), std::max(exponent, 1) - bias - fraction_bits);
  return byte >= 0x80 ? -value : value;
}

class WidenedSource : public io::Source {
 public:
  WidenedSource(io::SourcePtr bytes, Float8 format) : bytes_(std::move(bytes)) {
    for (int byte = 0; byte < 256; ++byte) {
      table_[byte] = std::bit_cast<std::uint32_t>(decode(byte, format)) >> 16;
    }
  }

  std::size_t read(std::span<char> buffer) override {
    const std::size_t count = bytes_->read(buffer.first(buffer.size() / 2));
    for (std::size_t at = count; at-- > 0;) {
      std::memcpy(&buffer[2 * at], &table_[static_cast<unsigned char>(buffer[at])], 2);
    }
    return 2 * count;
  }

 private:
  io::SourcePtr bytes_;
  std::array<std::uint16_t, 256> table_{};
};

}  // namespace

io::SourcePtr widened(io::SourcePtr bytes, Float8 format) {
  return std::make_unique<WidenedSource>(std::move(bytes), format);
}

}  // namespace whynan::formats
