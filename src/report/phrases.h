#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "finding/report.h"

// The words that the terminal and the page share. None of them is escaped yet.
namespace whynan::report {

// "train.py:42"
std::string location_of(const Place& place);
// The keys of `place`, without those that `known` has already told the reader.
std::vector<std::string> keys_of(const Place& place, const Place& known = {});
// Both of the above.
std::string describe(const Place& place, const Place& known = {});

// Numbers get four digits.
std::string text_of(const Fact& fact);
bool has_numbers(const Table& table, std::size_t column);

// The report's own remarks, then its capsule and the files that were read.
std::vector<Note> closing_remarks(const ReportData& report);
Note note_on(const Skipped& skipped);
// "1 cause, 2 warnings, 318 steps checked"
std::string tally_of(const ReportData& report);

}  // namespace whynan::report
