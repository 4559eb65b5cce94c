#include "scan/readers/reports.h"

#include <algorithm>
#include <set>
#include <stdexcept>

#include "capsule/file.h"
#include "output/marks.h"
#include "report/json.h"
#include "rules/catalog.h"
#include "scan/discover.h"

namespace whynan::scan {
namespace {

constexpr const char* kJsonFormat = "report";

bool is_capsule(const Input& input) {
  return input.compression == io::Compression::kNone && capsule::is_capsule(input.head);
}

// Its tensors hold the failure on purpose, so only its report counts.
void read_capsule(const Input& input, Results& results) {
  ReportData report = capsule::read(input.path).report;
  results.recalled = std::move(report.findings);
  results.skipped = std::move(report.skipped);
}

bool is_json_report(const Input& input) { return output::is_json_report(input.text); }

void read_json_report(const Input& input, Results& results) try {
  ReportData report = report::from_json(io::read_all(*input.open_text()), rules::rule_with_id);
  results.recalled = std::move(report.findings);
  // What an earlier check left out says nothing about the folder that its report lies in.
  if (input.is_named || !report.files) results.skipped = std::move(report.skipped);
} catch (const std::invalid_argument& error) {
  throw io::ReadError(io::ReadError::Kind::kUnchecked, error.what());
}

bool is_same(const Finding& one, const Finding& other) {
  return one.rule == other.rule && one.message == other.message &&
         std::ranges::equal(one.where, other.where, {}, &Place::file, &Place::file);
}

}  // namespace

std::vector<Reader> report_readers() {
  return {{"capsule", "", is_capsule, read_capsule},
          {kJsonFormat, "", is_json_report, read_json_report}};
}

void recall_findings(const Scan& scan, ReportData& report) {
  const auto has_recalled = [](const File& file) { return !file.results.recalled.empty(); };
  if (std::ranges::none_of(scan.files, has_recalled)) return;
  std::set<std::string> read;
  for (const File& file : scan.files) {
    if (file.reader || file.config) read.insert(identity_of(file.input.path));
  }

  std::vector<Finding> recalled;
  for (const File& file : scan.files) {
    const auto is_read_again = [&](const Finding& finding) {
      if (file.reader->format != kJsonFormat || file.input.is_named || finding.where.empty())
        return false;
      const std::string& about = finding.where.front().file;
      return read.contains(identity_of(about)) ||
             read.contains(identity_of(file.input.path.parent_path() / about));
    };
    const auto of_other_files = std::ssize(recalled);
    for (const Finding& finding : file.results.recalled) {
      // A run's capsule and its JSON hold the same findings.
      const auto repeats = [&](const Finding& other) { return is_same(finding, other); };
      if (std::none_of(recalled.begin(), recalled.begin() + of_other_files, repeats) &&
          std::ranges::none_of(report.findings, repeats) && !is_read_again(finding)) {
        recalled.push_back(finding);
      }
    }
  }
  report.findings.insert(report.findings.begin(), recalled.begin(), recalled.end());
}

}  // namespace whynan::scan
