#include "cli/delivery.h"

#include <fmt/core.h>

#include <cerrno>
#include <filesystem>

#include "diagnose/conclude.h"
#include "diagnose/ignore.h"
#include "io/read_error.h"
#include "io/sink.h"
#include "io/source.h"
#include "io/staging.h"
#include "report/html/page.h"
#include "report/json.h"
#include "report/terminal.h"
#include "scan/box_picture.h"

namespace whynan::cli {
namespace {

namespace fs = std::filesystem;

// `--json data.csv labels.csv` is a forgotten file name, so only a report is ever replaced.
void require_report_path(const std::string& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) throw io::WriteError("it is a folder");
  if (fs::exists(path, ignored) && !fs::is_regular_file(path, ignored)) return;
  if (fs::exists(path, ignored)) {
    if (!is_replaceable(io::read_up_to(*io::open_file(path), 64))) {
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

std::FILE* text_stream(const Delivery& delivery) {
  return delivery.json_path == "-" ? stderr : stdout;
}

void adjust(const Delivery& delivery, ReportData& report) {
  diagnose::ignore(delivery.ignored, report);
  report.is_strict = delivery.is_strict;
}

bool is_replaceable(std::string_view start) {
  return start.empty() || start.starts_with("{\n  \"schema\": ") ||
         start.starts_with(report::kPageStart);
}

int deliver(const Delivery& delivery, const std::function<ReportData()>& job) {
  const std::string& json_path = delivery.json_path;
  const bool is_json_in_file = !json_path.empty() && json_path != "-";
  std::string path;
  const auto cannot_write = [&](const std::exception& error) {
    return refuse(fmt::format("cannot write the report to '{}': {}", path, error.what()));
  };
  try {
    if (is_json_in_file) require_report_path(path = json_path);
    if (!delivery.html_path.empty()) require_report_path(path = delivery.html_path);
    ReportData report = job();
    adjust(delivery, report);
    std::FILE* stream = text_stream(delivery);
    const std::string text = report::to_terminal(report, report::wants_colour(fileno(stream)));
    // A reader that leaves early, as `head` does, has seen what it wanted.
    if (!print(stream, text) && errno != EPIPE) return refuse("cannot write the report's text");
    if (json_path == "-" && !print(stdout, report::to_json(report))) {
      return refuse("cannot write the report to standard output");
    }
    if (is_json_in_file) io::replace_file(path = json_path, report::to_json(report));
    if (!delivery.html_path.empty()) {
      scan::load_images(report);
      io::replace_file(path = delivery.html_path, report::to_html(report));
    }
    // There is no script here whose own status could tell of a crash.
    return verdict_of(report) == Verdict::kFailing ? 1 : diagnose::exit_status(report);
  } catch (const io::WriteError& error) {
    return cannot_write(error);
  } catch (const io::ReadError& error) {
    return cannot_write(error);
  }
}

}  // namespace whynan::cli
