#include "diagnose/conclude.h"

#include <algorithm>
#include <vector>

#include "diagnose/merge.h"
#include "diagnose/skips.h"
#include "finding/names.h"
#include "rules/error/no_step_seen.h"
#include "rules/error/script_crashed.h"

namespace whynan::diagnose {
namespace {

// What a process could not put in its own report.
std::optional<Skipped> blind_spot_of(const Process& process, bool run_failed) {
  const auto watched = std::ranges::find_if(process.frameworks, [](const std::string& name) {
    return name == "torch" || name == "tensorflow";
  });
  if (!process.load_error.empty() && watched != process.frameworks.end()) {
    return Skipped{.what = *watched + " in " + process.python,
                   .why = "that Python cannot import whynan: " + process.load_error,
                   .unchecked = true};
  }
  if (process.saw_work() && !process.exited_in_order && !run_failed) {
    return Skipped{.what = "the last steps of a process",
                   .why = "it was killed or left by `os._exit`, so they are not counted"};
  }
  return std::nullopt;
}

bool ended_the_training(const Finding& finding) {
  const bool is_numeric = kind_of(finding.rule) != "error" || finding.rule == kUnexplainedRule;
  return is_numeric && finding.role != Role::kWarning && !was_survived(finding);
}

}  // namespace

ReportData conclude(std::span<const Process> processes, const std::optional<Ending>& ending) {
  const bool failed =
      ending ? ending->status != 0 : std::ranges::any_of(processes, [](const Process& process) {
        return process.exception.has_value();
      });
  std::vector<Process> known(processes.begin(), processes.end());
  for (Process& process : known) {
    if (auto skipped = blind_spot_of(process, failed)) {
      process.report.skipped.push_back(std::move(*skipped));
    }
  }
  ReportData report = merge_processes(known);
  if (ending) report.script_exit = ending->status;
  // A bad step explains the crashes: whynan stopped one process, and its peers followed.
  const auto is_harmless = [](const Finding& finding) {
    return finding.role == Role::kWarning || was_survived(finding);
  };
  if (!std::ranges::all_of(report.findings, is_harmless)) return report;

  // An adapter that broke saw no step either, but its own words say why.
  const bool is_explained = std::ranges::any_of(processes, [](const Process& process) {
    return verdict_of(process.report) == Verdict::kIncomplete;
  });
  if (failed) {
    Finding crash = rules::script_crashed(processes, ending);
    if (verdict_of(report) == Verdict::kFailing) {
      crash.notes = {{"note", "it had survived the bad steps that whynan saw"}};
    }
    report.findings.insert(std::ranges::find(report.findings, Role::kWarning, &Finding::role),
                           std::move(crash));
  } else if (std::ranges::none_of(processes, &Process::saw_work) && !is_explained) {
    report.findings.insert(report.findings.begin(), rules::no_step_seen(processes));
  }
  return report;
}

int exit_status(const ReportData& report) {
  if (std::ranges::any_of(report.findings, ended_the_training)) return 1;
  if (const int status = report.script_exit.value_or(0); status != 0) return status;
  const Verdict verdict = verdict_of(report);
  if (report.is_strict && verdict == Verdict::kFailing) return 1;
  return verdict == Verdict::kIncomplete ? 2 : 0;
}

}  // namespace whynan::diagnose
