#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "formats/logs/metric_name.h"

namespace whynan::formats {

// What stands between a name and its number.
enum class Link : std::uint8_t {
  kBlank,
  kMark,  // `:` or `=`
  kVerb,  // "is", "was" or "to"
};

// A number in a line, with the words before it.
struct Field {
  std::string_view words{};  // Empty if there are none.
  std::string_view number{};
  std::string_view out_of{};  // The 200 of `80/200`.
  Link link = Link::kBlank;
  Split split = Split::kUnstated;  // From the last word such as `train` or `val` before it.

  double value() const;
  std::optional<std::int64_t> whole() const;
  std::optional<std::int64_t> whole_out_of() const;
};

// The numbers of a line in any format: `key=value`, `key: value`, `key value`, a dict or JSON.
// Dates, times, and numbers with a unit are left out.
struct Fields {
  std::vector<Field> all{};
  bool tells_of_error = false;

  void read(std::string_view line);
};

}  // namespace whynan::formats
