#pragma once

#include <cstdio>
#include <functional>
#include <string>
#include <string_view>

#include "finding/report.h"

namespace whynan::cli {

// False if the text could not be written.
bool print(std::FILE* stream, std::string_view text);

// Prints the problem as an error, and gives `kCannotDo`.
int refuse(std::string_view problem);

// Where the text of a report goes: standard output, unless the JSON goes there.
std::FILE* text_stream(std::string_view json_path);

// Runs `job`, prints its report, writes the JSON, and gives the exit status. A `json_path` that
// cannot be written is refused before the job starts.
int deliver(const std::string& json_path, const std::function<ReportData()>& job);

}  // namespace whynan::cli
