#include "formats/logs/text_log.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "evidence/settings.h"
#include "formats/logs/lines.h"
#include "formats/logs/messages.h"
#include "formats/logs/metric_lines.h"
#include "formats/logs/skimmer.h"

namespace whynan::formats {
namespace {

template <typename Predicate>
std::int64_t count_lines(std::string_view text, Predicate is_wanted) {
  std::int64_t count = 0;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (!trimmed(line).empty() && is_wanted(line)) ++count;
  }
  return count;
}

std::int64_t count_lines(std::string_view text) {
  return count_lines(text, [](std::string_view) { return true; });
}

bool has_clock(const CurvePoint& point) {
  return point.when.step != LogMoment::kUnknown || point.when.epoch != LogMoment::kUnknown;
}

}  // namespace

LogRead read_text_log(io::SourcePtr text, std::string_view head) {
  Skimmer lines(LogLines(std::move(text), has_task_labels(head)));
  MetricLines metrics;
  MessageReader messages;
  LogRead read;
  try {
    while (LogLine* line = lines.next()) {
      metrics.add(*line);
      line->step = metrics.step();
      messages.add(*line);
      read.items = line->number;
    }
  } catch (const io::ReadError& error) {
    read.damage = error;
  }
  read.log = std::move(metrics).finish();
  read.log.messages = messages.finish();
  return read;
}

bool has_loss_series(std::string_view head) {
  if (!contains_any(head, {"oss", "OSS", " avg", "_mem", "ost", "mse", "MSE", "nll", "ppl", "obj",
                           "elbo", "err", "nan", "NaN", "inf"}))
    return false;
  LogLines lines(io::open_memory(head), has_task_labels(head));
  MetricLines metrics;
  while (const LogLine* line = lines.next()) metrics.add(*line);
  const RunLog log = std::move(metrics).finish();
  // A dataset in JSON may have a column of losses too, but it has no steps and no learning rate.
  const bool is_json = trimmed(head).find_first_of("{[") == 0 && head.find("\":") != head.npos;
  for (const Attempt& attempt : log.attempts) {
    const bool has_optimizer = std::ranges::any_of(attempt.curves, [](const Curve& curve) {
      return curve.measure == Measure::kLearningRate || curve.measure == Measure::kGradient;
    });
    for (const Curve& curve : attempt.curves) {
      if (curve.measure != Measure::kLoss) continue;
      const CurvePoint& first = curve.points.front();
      const CurvePoint& last = curve.points.back();
      const bool is_timed = has_clock(last) && (first.when.step != last.when.step ||
                                                first.when.epoch != last.when.epoch);
      const bool is_dense = curve.count * 4 >= count_lines(head);
      if (is_timed || (is_dense && (has_optimizer || has_clock(last)))) return true;
      if (is_dense && !is_json && curve.count > 2) return true;
    }
  }
  return false;
}

bool has_logger_lines(std::string_view head) {
  const auto is_logged = [](std::string_view line) {
    return contains_any(line.substr(0, 60), {"INFO", "WARNING", "DEBUG"});
  };
  return count_lines(head.substr(0, 2000), is_logged) > 0 && !is_source_code(head);
}

bool is_source_code(std::string_view head) {
  const auto is_code = [](std::string_view line) {
    line = line.substr(0, line.find('\r'));
    return line.starts_with("import ") || line.starts_with("#include ") ||
           (line.starts_with("from ") && line.find(" import ") != line.npos) ||
           (line.starts_with("def ") && line.ends_with(':'));
  };
  return head.starts_with("#!") || count_lines(head, is_code) > 0;
}

}  // namespace whynan::formats
