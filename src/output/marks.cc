#include "output/marks.h"

#include <fmt/core.h>

#include <cctype>
#include <string>

namespace whynan::output {

bool is_json_report(std::string_view head) {
  constexpr std::size_t kWithin = 128;
  std::string start(head.substr(0, kWithin));
  std::erase_if(start, [](unsigned char c) { return std::isspace(c) || std::isdigit(c); });
  return start.starts_with(R"({"schema":,"verdict":")");
}

bool has_capsule_mark(std::string_view head) {
  using namespace std::string_view_literals;
  constexpr std::size_t kWithin = 64;
  // The length has eight bytes, of which the upper four are zero.
  return head.size() > 4 && head.substr(4).starts_with("\0\0\0\0{"sv) &&
         head.substr(0, kWithin).find(fmt::format("\"{}\"", kCapsuleKey)) != std::string_view::npos;
}

}  // namespace whynan::output
