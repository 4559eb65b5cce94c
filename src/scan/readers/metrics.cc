#include "formats/logs/metric_files.h"
#include "scan/log_results.h"
#include "scan/reader.h"

namespace whynan::scan {
namespace {

bool is_event_file(const Input& input) { return formats::is_event_file(input.head); }

void scan_event_file(const Input& input, Results& results) {
  const std::string folder = std::filesystem::absolute(input.path).parent_path().filename();
  // "validation", "eval_0", or "loss_val" as `add_scalars` names it.
  const bool is_evaluation =
      formats::classify_name(folder + "/loss").split == formats::Split::kEvaluation &&
      !folder.starts_with("test") && !folder.starts_with("dev");
  const auto split = is_evaluation ? formats::Split::kEvaluation : formats::Split::kUnstated;
  keep_log(input, formats::read_event_file(input.open(), split), results);
}

// What a config names as data is data, whatever its columns.
bool may_hold_metrics(const Input& input) {
  return input.encoding && input.purpose == Purpose::kUnknown;
}

bool is_metric_json(const Input& input) {
  return may_hold_metrics(input) && formats::is_metric_json(input.text);
}

void scan_metric_json(const Input& input, Results& results) {
  formats::LogRead read = formats::read_metric_json(input.open_text(), input.text);
  // Unlike any other log, the state of a Hugging Face `Trainer` is read again to resume.
  if (read.damage && input.text.find("\"log_history\"") != std::string::npos) {
    add_error(input, *read.damage, results);
    read.damage.reset();
  }
  keep_log(input, std::move(read), results);
}

bool is_metric_table(const Input& input) {
  return may_hold_metrics(input) &&
         formats::is_metric_table(input.text, input.path.stem().native());
}

void scan_metric_table(const Input& input, Results& results) {
  const std::string name = input.path.stem();
  keep_log(input, formats::read_metric_table(input.open_text(), input.text, name), results);
}

}  // namespace

std::vector<Reader> metric_readers() {
  return {{"event file", "events", is_event_file, scan_event_file},
          {"JSON history", "entries", is_metric_json, scan_metric_json},
          {"metrics table", "rows", is_metric_table, scan_metric_table}};
}

}  // namespace whynan::scan
