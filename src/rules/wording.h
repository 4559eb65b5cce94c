#pragma once

#include <string>

#include "evidence/trace.h"
#include "finding/finding.h"

// The phrases and places that rules share.
namespace whynan::rules {

// Four significant digits: "0.001", "6.55e+04", "-inf", "NaN".
std::string number(double value);
// "NaN", "inf", "-inf" or "NaN and inf".
std::string badness(const Stats& stats);
// "3 of 640 values are NaN", or "it is NaN" for a single one.
std::string share(std::int64_t some, std::int64_t all, std::string_view what);
std::string bad_share(const Stats& stats);

// "`log`", or "the derivative of `sqrt`".
std::string title(const Trace& trace, const Op& op);
// "sample 412", "samples 3 and 9", "row 5 of the batch".
std::string name_samples(const Batch& batch, const std::vector<int>& rows);
std::string capitalised(std::string text);
// The first line of an exception's text, cut to a readable length.
std::string headline(const std::string& error);

Place place_at(const Source& source, std::string note);
Place place_of(const Trace& trace, const Op& op, std::string note);
// Adds a supporting place, unless the finding already marks that very span.
void relate(Finding& finding, Place place);

}  // namespace whynan::rules
