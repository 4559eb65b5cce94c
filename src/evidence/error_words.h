#pragma once

#include <string_view>

#include "base/text.h"

// The words by which an error's text shows that numbers had a part in it, live or in a log.
namespace whynan {

// Whether one of `words` stands in `lowered` with no letter, digit or underscore next to it.
bool has_word(std::string_view lowered, Names words);

// Whether text in lower case names a NaN or an infinity.
bool names_non_finite_value(std::string_view lowered);

// Whether an exception's text does so, also within an identifier, or speaks of a value out of its
// range.
bool sounds_numeric(std::string_view error);

}  // namespace whynan
