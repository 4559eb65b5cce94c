#include "formats/annotations/file.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/text.h"

namespace whynan::formats::annotations {

std::optional<std::int64_t> whole_number(std::string_view text) {
  std::int64_t exact = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), exact);
  if (error == std::errc() && stop == text.data() + text.size()) return exact;

  constexpr double kLargestExact = 0x1p53;
  const auto value = parse_number(text);
  if (!value || *value != std::floor(*value) || std::abs(*value) > kLargestExact) return {};
  return static_cast<std::int64_t>(*value);
}

std::string number_text(double value) { return fmt::format("{:.12g}", value + 0.0); }

std::string quotable(std::string_view line) {
  constexpr std::size_t kLongest = 200;
  return line.size() <= kLongest ? std::string(line) : std::string();
}

std::string cited(std::string_view value) {
  constexpr std::size_t kLongest = 40;
  return fmt::format("`{}{}`", value.substr(0, kLongest), value.size() > kLongest ? "..." : "");
}

std::filesystem::path stated_path(std::string_view text) {
  std::string path(text);
  std::ranges::replace(path, '\\', '/');
  return path;
}

std::filesystem::path folder_of(const std::filesystem::path& file) {
  std::error_code ignored;
  return std::filesystem::absolute(file, ignored).lexically_normal().parent_path();
}

}  // namespace whynan::formats::annotations
