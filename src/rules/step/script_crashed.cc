#include "rules/step/script_crashed.h"

#include <fmt/core.h>

#include <string>
#include <string_view>

#include "rules/catalog.h"

namespace whynan::rules {
namespace {

constexpr std::size_t kLongestMessage = 200;

// The first line, cut short: the script's own traceback has the rest.
std::string brief(std::string_view message) {
  const std::size_t start = message.find_first_not_of(" \t\r\n");
  if (start == std::string_view::npos) return "";
  message.remove_prefix(start);
  message = message.substr(0, message.find_first_of("\r\n"));
  if (message.size() <= kLongestMessage) return std::string(message);
  std::size_t end = kLongestMessage;
  const auto is_inside_character = [&] {
    return (static_cast<unsigned char>(message[end]) & 0xC0U) == 0x80;
  };
  while (end > 0 && is_inside_character()) --end;
  return fmt::format("{}...", message.substr(0, end));
}

// The first worker to raise takes the others and their launcher down. Without one, the last
// exception ended the run, and the script survived the earlier ones.
const Process* first_to_fail(std::span<const Process> processes) {
  const Process* worker = nullptr;
  const Process* last = nullptr;
  for (const Process& process : processes) {
    if (!process.exception) continue;
    const bool is_worker = process.rank || process.saw_work();
    if (is_worker && (worker == nullptr || process.ended < worker->ended)) worker = &process;
    if (last == nullptr || process.ended > last->ended) last = &process;
  }
  return worker != nullptr ? worker : last;
}

std::string what_happened(const std::optional<Ending>& ending) {
  if (!ending) return "the watched code failed";
  if (ending->signal == "SIGINT") return "the script was interrupted by SIGINT";
  if (!ending->signal.empty()) return "the script was killed by " + ending->signal;
  return fmt::format("the script exited with status {}", ending->status);
}

void add_exception(Finding& finding, const UncaughtException& exception,
                   std::optional<std::int64_t> rank) {
  const std::string message = brief(exception.message);
  finding.message +=
      fmt::format(" after {}{}{}", exception.type, message.empty() ? "" : ": ", message);
  finding.facts.emplace_back("exception", exception.type);
  Place place = exception.place;
  place.rank = rank;
  if (place != Place{}) finding.where.push_back(std::move(place));
}

}  // namespace

Finding script_crashed(std::span<const Process> processes, const std::optional<Ending>& ending,
                       std::string seen_before) {
  Finding finding{.rule = &kScriptCrashed,
                  .role = Role::kSymptom,
                  .confidence = Confidence::kProven,
                  .message = what_happened(ending)};
  if (ending) finding.facts.emplace_back("status", std::int64_t{ending->status});
  if (ending && !ending->signal.empty()) finding.facts.emplace_back("signal", ending->signal);

  // Python dies of a signal after an exception only when that is KeyboardInterrupt.
  const bool was_killed = ending && !ending->signal.empty() && ending->signal != "SIGINT";
  const Process* failed = was_killed ? nullptr : first_to_fail(processes);
  if (failed != nullptr && failed->exception) {
    add_exception(finding, *failed->exception, failed->rank);
  }
  finding.notes.push_back({"note", std::move(seen_before)});
  if (ending && ending->signal == "SIGKILL") {
    finding.notes.push_back({"note", "the kernel sends SIGKILL when memory runs out"});
  }
  return finding;
}

const Rule kScriptCrashed{
    .id = "error/script-crashed",
    .summary = "the script failed, and no numeric cause explains it",
    .lies_in = LiesIn::kProgram,
    .leaves_job_undone = true,
    .explanation = R"(
The script ended with an exception, a non-zero status or a signal, and whynan
saw no NaN, infinity or bad label that explains it. The verdict is `incomplete`,
because the steps that would have followed were never checked. `whynan run`
passes the script's own exit status on.

A job that went on after a bad step gets this finding below that step's cause.
The verdict is then `failing`, and the exit status 1 unless the step was skipped.

To confirm that the failure is the script's own, run it without whynan: it
should end in the same way. SIGKILL often means that the machine ran out of
memory, and SIGSEGV or SIGABRT a fault in native code, which
`python -X faulthandler` traces.

Fix the error in the script's own traceback, then run it under whynan again.
)",
};

}  // namespace whynan::rules
