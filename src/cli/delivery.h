#pragma once

#include <cstdio>
#include <functional>
#include <string>
#include <string_view>

#include "cli/command.h"
#include "finding/report.h"

namespace whynan::cli {

// False if the text could not be written.
bool print(std::FILE* stream, std::string_view text);

// Prints the problem as an error, and gives `kCannotDo`.
int refuse(std::string_view problem);

// Where the text of a report goes: standard output, unless the JSON goes there.
std::FILE* text_stream(const Delivery& delivery);

// Applies `--ignore` and `--strict`.
void adjust(const Delivery& delivery, ReportData& report);

// Whether a file that begins so may be replaced by a report: it is an earlier one, or empty.
bool is_replaceable(std::string_view start);

// Runs `job`, prints its report, writes the files, and gives the exit status. A file that cannot be
// written is refused before the job starts.
int deliver(const Delivery& delivery, const std::function<ReportData()>& job);

}  // namespace whynan::cli
