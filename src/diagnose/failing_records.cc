#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "diagnose/joins.h"

namespace whynan::diagnose {
namespace {

using rules::CurveShape;

// Beyond these, the numbers are not those of a real run, and their product could overflow.
constexpr double kLargestBatch = 1e6;
constexpr std::int64_t kLargestStep = 1'000'000'000;

const Setting* for_training(const rules::RunConfig& config, Names names) {
  for (const Setting* setting : config.settings->named(names)) {
    if (!contains_any(setting->path(), {"eval", "val", "test"})) return setting;
  }
  return nullptr;
}

// Whether one reader takes the records in the order of the files.
bool reads_in_order(const RunLog& log, const rules::RunConfig& config, std::size_t files) {
  if (config && config.setup->trainer == Trainer::kObjectDetectionApi) {
    const Setting& root = config.settings->root();
    const auto number = [&](std::string_view path, double fallback) {
      const Setting* setting = root.find(path);
      return setting ? setting->number.value_or(fallback) : fallback;
    };
    const Setting* shuffle = root.find("train_input_reader.shuffle");
    return shuffle && shuffle->is_off() &&
           (files == 1 || number("train_input_reader.num_readers", 0) == 1) &&
           number("train_input_reader.sample_1_of_n_examples", 1) == 1;
  }
  if (config && config.setup->trainer != Trainer::kUnknown) return false;
  const Setting* accumulation = nullptr;
  const Setting* shuffle = nullptr;
  if (config) {
    shuffle = for_training(config, {"shuffle", "shuffle_train", "train_shuffle"});
    for (const Setting& setting : config.settings->each()) {
      if (is_accumulation_key(setting.name)) accumulation = &setting;
    }
  }
  const LoggedSetting* logged = log.messages.setting("shuffle");
  const bool is_off =
      logged ? is_one_of(lower_case(logged->value), {"false", "0"}) : shuffle && shuffle->is_off();
  return is_off && files <= 1 && setting_of(log, "world_size", nullptr).value_or(1) <= 1 &&
         setting_of(log, "accumulation", accumulation).value_or(1) <= 1;
}

std::vector<DataExtent> training_files(const rules::RunConfig& config,
                                       const std::vector<DataExtent>& data) {
  std::vector<DataExtent> files = data;
  std::erase_if(files, [&](const DataExtent& file) {
    return file.is_for_validation || (file.setup && file.setup != config.setup);
  });
  if (std::ranges::any_of(files, &DataExtent::is_for_training)) {
    std::erase_if(files, [](const DataExtent& file) { return !file.is_for_training; });
  }
  return files;
}

// The steps between two records of the loss; 0 if there are too few to tell.
std::int64_t logging_interval(const RunLog& log) {
  if (log.attempts.empty()) return 0;
  for (const Curve& curve : log.attempts.back().curves) {
    if (curve.measure != Measure::kLoss || curve.is_evaluation || curve.points.size() < 2) continue;
    const auto last = curve.points.rbegin();
    return std::max<std::int64_t>(last[0].when.step - last[1].when.step, 0);
  }
  return 0;
}

// `count` records from `first` on, through the files and round again.
std::vector<RecordSpan> spans_of(std::int64_t first, std::int64_t count,
                                 const std::vector<DataExtent>& files, std::int64_t total) {
  if (total == 0) return {{"", first, first + count - 1}};
  std::vector<RecordSpan> spans;
  first %= total;
  for (std::size_t index = 0; count > 0; index = (index + 1) % files.size()) {
    const DataExtent& file = files[index];
    const std::int64_t taken = std::clamp<std::int64_t>(file.records - first, 0, count);
    if (taken > 0) spans.push_back({file.file, first, first + taken - 1});
    first = std::max<std::int64_t>(first - file.records, 0);
    count -= taken;
  }
  return spans;
}

std::string described(const std::vector<RecordSpan>& spans) {
  std::vector<std::string> parts;
  parts.reserve(spans.size());
  for (const RecordSpan& span : spans) {
    parts.push_back(fmt::format("{} to {}{}{}", span.first, span.last,
                                span.file.empty() ? "" : " of ", span.file));
  }
  return fmt::format("records {}", fmt::join(parts, " and "));
}

}  // namespace

std::optional<double> setting_of(const RunLog& log, std::string_view name,
                                 const Setting* in_config) {
  const LoggedSetting* logged = log.messages.setting(name);
  const auto value = logged      ? parse_number(logged->value)
                     : in_config ? in_config->number
                                 : std::nullopt;
  return value && std::isfinite(*value) ? value : std::nullopt;
}

bool RecordSpan::holds(const Place& place) const {
  return place.file == file && place.record && *place.record >= first && *place.record <= last;
}

std::optional<FailingRecords> failing_records(const rules::CurveVerdict& verdict,
                                              const rules::RunConfig& config,
                                              const std::vector<DataExtent>& data) {
  const RunLog& log = *verdict.log;
  const bool is_of_a_batch =
      verdict.shape != CurveShape::kExplosion && verdict.shape != CurveShape::kScaleCollapse &&
      verdict.shape != CurveShape::kEvaluationOnly && verdict.shape != CurveShape::kOtherSteps;
  const std::vector<DataExtent> files = training_files(config, data);
  const double batch_size =
      setting_of(log, "batch_size", config ? config.setup->batch_size : nullptr).value_or(0);
  if (!is_of_a_batch || !verdict.last_good || !log.first_step || log.attempts.size() != 1 ||
      batch_size < 1 || batch_size > kLargestBatch || !reads_in_order(log, config, files.size())) {
    return {};
  }
  const std::int64_t good = verdict.last_good->when.step;
  const std::int64_t interval = logging_interval(log);
  const std::int64_t steps = verdict.first_bad ? verdict.first_bad->when.step - good : interval;
  // A resumed run reads its data from the start again.
  const std::int64_t start = rules::resumed_step(log).value_or(0);
  if (good < start || good > kLargestStep || steps <= 0 || steps > kLargestStep ||
      *log.first_step > start + std::max(interval, steps) + 1) {
    return {};
  }
  const std::int64_t done = good - start + (*log.first_step == start ? 1 : 0);
  const auto batch = static_cast<std::int64_t>(batch_size);
  std::int64_t total = 0;
  for (const DataExtent& file : files) total += file.records;
  const bool has_wrapped = total > 0 && done * batch >= total;
  // Other loaders end an epoch with a short batch, or drop it.
  const bool is_endless = config && config.setup->trainer == Trainer::kObjectDetectionApi;
  if ((total > 0 && steps * batch >= total) || (has_wrapped && !is_endless)) return {};

  FailingRecords records{.spans = spans_of(done * batch, steps * batch, files, total)};
  const std::int64_t from = std::max<std::int64_t>(done - 1, 0);
  records.nearby = spans_of(from * batch, (done + steps + 1 - from) * batch, files, total);
  records.reasoning =
      fmt::format("the data is not shuffled, so after {} good steps of {} the run was reading {}{}",
                  done, batch, described(records.spans),
                  has_wrapped  ? ", which it had passed in an earlier epoch"
                  : total == 0 ? ", modulo their number"
                               : "");
  return records;
}

}  // namespace whynan::diagnose
