#include "formats/checkpoints/checksum.h"

#include <isa-l/crc.h>

#include <bit>

namespace whynan::formats {
namespace {

// Polynomials over GF(2), with the coefficient of x^0 in the highest bit.
std::uint32_t multiply(std::uint32_t left, std::uint32_t right, std::uint32_t modulus) {
  std::uint32_t product = 0;
  for (; left != 0; left <<= 1) {
    if (left >> 31) product ^= right;
    right = right >> 1 ^ (right & 1 ? modulus : 0);
  }
  return product;
}

}  // namespace

void Checksum::add(std::string_view bytes) {
  // ISA-L only reads them, though one of its signatures lacks the `const`.
  auto* data = reinterpret_cast<unsigned char*>(const_cast<char*>(bytes.data()));
  if (kind_ == Kind::kZip) crc_ = crc32_gzip_refl(crc_, data, bytes.size());
  if (kind_ == Kind::kTensorFlow) crc_ = ~crc32_iscsi(data, static_cast<int>(bytes.size()), ~crc_);
  size_ += bytes.size();
}

// Each byte that follows multiplies the sum so far by x^8.
void Checksum::append(const Checksum& next) {
  const std::uint32_t modulus = kind_ == Kind::kZip ? 0xedb88320 : 0x82f63b78;
  std::uint32_t power = 1U << (31 - 8);
  for (std::uint64_t left = next.size_; left != 0 && crc_ != 0; left >>= 1) {
    if (left & 1) crc_ = multiply(crc_, power, modulus);
    power = multiply(power, power, modulus);
  }
  crc_ ^= next.crc_;
  size_ += next.size_;
}

std::uint32_t Checksum::value() const {
  return kind_ == Kind::kTensorFlow ? std::rotr(crc_, 15) + 0xa282ead8 : crc_;
}

}  // namespace whynan::formats
