#pragma once

#include <string>
#include <string_view>

namespace whynan::report {

// Safe between tags and inside a quoted attribute. Control characters show as they do in a
// terminal. All text from a report goes through here.
std::string escaped(std::string_view text);

// As `escaped`, with what stands between backticks set as code, and line breaks kept.
std::string prose(std::string_view text);

}  // namespace whynan::report
