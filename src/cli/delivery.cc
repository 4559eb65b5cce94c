#include "cli/delivery.h"

#include <fmt/core.h>

#include <filesystem>

#include "cli/command.h"
#include "diagnose/conclude.h"
#include "io/read_error.h"
#include "io/sink.h"
#include "io/source.h"
#include "io/staging.h"
#include "report/json.h"
#include "report/terminal.h"

namespace whynan::cli {
namespace {

namespace fs = std::filesystem;

// `--json data.csv labels.csv` is a forgotten file name, so only a report is ever replaced.
void require_report_path(const std::string& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) throw io::WriteError("it is a folder");
  if (fs::exists(path, ignored) && !fs::is_regular_file(path, ignored)) return;
  if (fs::exists(path, ignored)) {
    const std::string start = io::read_up_to(*io::open_file(path), 64);
    if (!start.empty() && !start.starts_with("{\n  \"schema\": ")) {
      throw io::WriteError("it exists, and is not a report of whynan's");
    }
  }
  const io::Staging trial(path);
}

}  // namespace

bool print(std::FILE* stream, std::string_view text) {
  return std::fwrite(text.data(), 1, text.size(), stream) == text.size() &&
         std::fflush(stream) == 0;
}

int refuse(std::string_view problem) {
  print(stderr, refusal(problem).text);
  return kCannotDo;
}

std::FILE* text_stream(std::string_view json_path) { return json_path == "-" ? stderr : stdout; }

int deliver(const std::string& json_path, const std::function<ReportData()>& job) {
  const bool is_json_in_file = !json_path.empty() && json_path != "-";
  const auto cannot_write = [&](const std::exception& error) {
    return refuse(fmt::format("cannot write the report to '{}': {}", json_path, error.what()));
  };
  try {
    if (is_json_in_file) require_report_path(json_path);
    const ReportData report = job();
    std::FILE* stream = text_stream(json_path);
    print(stream, report::to_terminal(report, report::wants_colour(fileno(stream))));
    if (json_path == "-" && !print(stdout, report::to_json(report))) {
      return refuse("cannot write the report to standard output");
    }
    if (is_json_in_file) io::replace_file(json_path, report::to_json(report));
    return diagnose::exit_status(report);
  } catch (const io::WriteError& error) {
    return cannot_write(error);
  } catch (const io::ReadError& error) {
    return cannot_write(error);
  }
}

}  // namespace whynan::cli
