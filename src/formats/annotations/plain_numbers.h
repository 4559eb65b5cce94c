#pragma once

#include <cstddef>
#include <string_view>

namespace whynan::formats::annotations {

// The length of the JSON list that `text` begins with, if it holds nothing but numbers such as
// `-12.5`; otherwise 0. It converts none of them, which is most of the time that a parser takes.
std::size_t count_plain_numbers(std::string_view text);

}  // namespace whynan::formats::annotations
