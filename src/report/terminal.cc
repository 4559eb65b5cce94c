#include "report/terminal.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "finding/names.h"
#include "finding/order.h"
#include "report/finding_text.h"
#include "report/style.h"
#include "report/table_text.h"
#include "report/text.h"

namespace whynan::report {
namespace {

constexpr std::size_t kSkippedShown = 6;

std::string counted(std::int64_t count, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", count, count == 1 ? one : many);
}

std::string labelled(std::string_view label, std::string_view text, Tint tint, Style style) {
  const int indent = width_of(label) + 1;
  return fmt::format("{} {}\n", style.paint(tint, printable(label)),
                     fmt::join(wrap(text, kColumns - indent), "\n" + std::string(indent, ' ')));
}

std::string skipped_text(std::vector<Skipped> all, Style style) {
  sort_keeping_ties(all, [](const Skipped& skipped) { return !skipped.unchecked; });
  std::string text;
  for (std::size_t index = 0; index < std::min(all.size(), kSkippedShown); ++index) {
    const Skipped& skipped = all[index];
    text += labelled(skipped.unchecked ? "not checked:" : "not seen into:",
                     fmt::format("{}: {}", skipped.what, skipped.why), Tint::kYellow, style);
  }
  if (all.size() > kSkippedShown) {
    text += fmt::format("and {} more, listed in the JSON report\n", all.size() - kSkippedShown);
  }
  return text;
}

std::string files_text(const std::vector<FilesRead>& files) {
  std::vector<std::string> parts;
  for (const FilesRead& read : files) {
    const bool has_items = !read.unit.empty() && read.items > read.files;
    parts.push_back(fmt::format("{} ({}{})", read.format, counted(read.files, "file", "files"),
                                has_items ? fmt::format(", {} {}", read.items, read.unit) : ""));
  }
  if (parts.empty()) return "";
  const auto lines = wrap(fmt::format("{}", fmt::join(parts, ", ")), kColumns - 6);
  return fmt::format("read: {}\n", fmt::join(lines, "\n      "));
}

std::string what_was_checked(const ReportData& report) {
  if (report.files) {
    std::int64_t count = 0;
    for (const FilesRead& read : *report.files) count += read.files;
    return counted(count, "file", "files") + " checked";
  }
  std::vector<std::string> parts;
  if (report.steps > 0 || report.evaluation_batches == 0) {
    parts.push_back(counted(report.steps, "step", "steps"));
  }
  if (report.evaluation_batches > 0) {
    parts.push_back(counted(report.evaluation_batches, "evaluation batch", "evaluation batches"));
  }
  const auto dropped = static_cast<std::int64_t>(report.skipped_steps.size());
  return fmt::format("{} checked{}", fmt::join(parts, " and "),
                     dropped > 0 ? fmt::format(", {} skipped", dropped) : "");
}

std::string verdict_line(const ReportData& report, Style style) {
  std::vector<std::string> parts;
  for (const Role role : {Role::kCause, Role::kSymptom, Role::kWarning}) {
    if (const auto count = std::ranges::count(report.findings, role, &Finding::role); count > 0) {
      parts.push_back(counted(count, name_of(role), fmt::format("{}s", name_of(role))));
    }
  }
  parts.push_back(what_was_checked(report));

  const Verdict verdict = verdict_of(report);
  const Tint tint = verdict == Verdict::kHealthy   ? Tint::kGreen
                    : verdict == Verdict::kFailing ? Tint::kRed
                                                   : Tint::kYellow;
  return fmt::format("whynan: {} ({})\n", style.paint(tint, name_of(verdict)),
                     fmt::join(parts, ", "));
}

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

std::string to_terminal(const ReportData& report, bool colour) {
  const Style style{colour};
  std::string text;
  for (const Finding& finding : report.findings) text += finding_text(finding, style) + "\n";
  for (const Table& table : report.tables) text += table_text(table, style) + "\n";
  for (const Note& remark : report.remarks) {
    text += labelled(remark.label + ":", remark.text, Tint::kPlain, style);
  }
  if (!report.capsule.empty()) {
    text += fmt::format("{} whynan replay {}\n", style.paint(Tint::kPlain, "saved:"),
                        printable(report.capsule));
  }
  if (report.files) text += files_text(*report.files);
  return text + skipped_text(report.skipped, style) + verdict_line(report, style);
}

bool wants_colour(int descriptor) {
  return isatty(descriptor) != 0 && environment("NO_COLOR").empty() &&
         environment("TERM") != "dumb";
}

}  // namespace whynan::report
