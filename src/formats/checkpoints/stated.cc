#include "formats/checkpoints/stated.h"

#include <algorithm>

namespace whynan::formats {

std::uint64_t little_endian(std::string_view bytes) {
  std::uint64_t value = 0;
  for (std::size_t at = std::min<std::size_t>(bytes.size(), 8); at-- > 0;) {
    value = value << 8 | static_cast<unsigned char>(bytes[at]);
  }
  return value;
}

std::filesystem::path path_within(const std::filesystem::path& folder, const std::string& name) {
  const std::filesystem::path relative = std::filesystem::path(name).lexically_normal();
  const bool leads_out = relative.empty() || relative.is_absolute() || *relative.begin() == ".." ||
                         name.find('\0') != std::string::npos;
  return leads_out ? std::filesystem::path() : folder / relative;
}

}  // namespace whynan::formats
