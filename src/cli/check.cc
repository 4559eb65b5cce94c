#include "cli/check.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>

#include "diagnose/conclude.h"
#include "io/source.h"
#include "io/staging.h"
#include "repair/copy.h"
#include "report/json.h"
#include "report/terminal.h"
#include "report/text.h"
#include "scan/scan.h"

namespace whynan::cli {
namespace {

namespace fs = std::filesystem;

bool print(std::FILE* stream, std::string_view text) {
  return std::fwrite(text.data(), 1, text.size(), stream) == text.size() &&
         std::fflush(stream) == 0;
}

int refuse(const std::string& problem) {
  print(stderr, refusal(problem).text);
  return kCannotDo;
}

class ProgressBar {
 public:
  ProgressBar() = default;
  ~ProgressBar() {
    if (ticks_ > kQuietTicks) print(stderr, "\r\x1b[K");
  }
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void show(std::int64_t done, std::int64_t total) {
    constexpr std::int64_t kWidth = 30;
    if (!is_on_terminal_ || total == 0 || ++ticks_ <= kQuietTicks) return;
    const auto filled = static_cast<std::size_t>(done * kWidth / total);
    print(stderr, fmt::format("\rchecking [{:<{}}] {} of {} MB", std::string(filled, '='), kWidth,
                              done >> 20, total >> 20));
  }

 private:
  static constexpr int kQuietTicks = 3;
  bool is_on_terminal_ = isatty(STDERR_FILENO) != 0;
  int ticks_ = 0;
};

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

std::string describe_copy(const Check& command, const repair::Copy& copy, const ReportData& again) {
  std::string text = fmt::format(
      "wrote {} with {} change{}, listed in {}\n", report::printable(command.fix_path),
      copy.changes, copy.changes == 1 ? "" : "s", report::printable(copy.changes_file.native()));
  if (verdict_of(again) != Verdict::kFailing) return text + "the copy has no cause of failure\n";
  text += "the copy still fails, as these have no one right answer:\n";
  for (const Finding& finding : again.findings) {
    if (finding.role == Role::kWarning) continue;
    text += fmt::format("  {}: {}\n", finding.rule, report::printable(finding.message));
  }
  const auto is_a_gap = [](const Finding& finding) { return finding.rule.starts_with("input/"); };
  if (!command.imputation && std::ranges::any_of(again.findings, is_a_gap)) {
    text += "--impute fills the gaps in tables and in .npy and .npz files\n";
  }
  return text;
}

}  // namespace

int check(const Check& command, const std::vector<scan::Reader>& lent_readers,
          const std::function<void()>& on_tick) {
  const bool is_json_on_stdout = command.json_path == "-";
  const bool is_json_in_file = !command.json_path.empty() && !is_json_on_stdout;
  const auto run = [&](const std::vector<std::string>& paths) {
    ProgressBar bar;
    return scan::run(paths, {command.is_deep, command.jobs, lent_readers,
                             [&](std::int64_t done, std::int64_t total) {
                               if (on_tick) on_tick();
                               bar.show(done, total);
                             }});
  };
  std::string writing;
  const auto now_writing = [&](const char* what, const std::string& path) {
    writing = fmt::format("{} to '{}'", what, path);
    return path;
  };
  try {
    if (is_json_in_file) require_report_path(now_writing("the report", command.json_path));
    if (!command.fix_path.empty())
      repair::require_writable(now_writing("the copy", command.fix_path));

    const auto scanned = run(command.paths);
    const ReportData report = scan::report_of(*scanned);
    std::FILE* stream = is_json_on_stdout ? stderr : stdout;
    print(stream, report::to_terminal(report, report::wants_colour(fileno(stream))));
    if (is_json_on_stdout && !print(stdout, report::to_json(report))) {
      return refuse("cannot write the report to standard output");
    }
    if (is_json_in_file) {
      io::replace_file(now_writing("the report", command.json_path), report::to_json(report));
    }
    if (!command.fix_path.empty()) {
      const repair::Copy copy = repair::write_copy(
          *scanned, command.paths, now_writing("the copy", command.fix_path), command.imputation);
      print(stream, describe_copy(command, copy, scan::report_of(*run(copy.paths))));
    }
    return diagnose::exit_status(report);
  } catch (const io::WriteError& error) {
    return refuse(fmt::format("cannot write {}: {}", writing, error.what()));
  } catch (const io::ReadError& error) {
    return refuse(fmt::format("cannot write {}: {}", writing, error.what()));
  }
}

}  // namespace whynan::cli
