#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "diagnose/joins.h"
#include "rules/wording.h"

namespace whynan::diagnose {
namespace {

// The usual recipe for detectors under SGD: 0.02 for a batch of 16.
constexpr double kRatePerImage = 0.00125;

double to_digits(double value, int digits) {
  return parse_number(fmt::format("{:.{}g}", value, digits)).value_or(value);
}

}  // namespace

void suggest_rate(const rules::RunConfig& config, rules::CurveVerdict& verdict) {
  const RunLog& log = *verdict.log;
  Finding& finding = verdict.finding;
  const Setting* rate_setting = config ? config.setup->rate : nullptr;
  const Setting* batch_setting = config ? config.setup->batch_size : nullptr;
  const double stated = setting_of(log, "learning_rate", rate_setting).value_or(0);
  const double at_onset = verdict.learning_rate.value_or(stated);
  if (!std::isfinite(at_onset) || at_onset <= 0) return;
  const double batch = setting_of(log, "batch_size", batch_setting).value_or(0);

  const bool is_detector = config && config.setup->trainer != Trainer::kUnknown &&
                           contains_any(config.setup->optimizer, {"sgd", "momentum"});
  double rate = to_digits(at_onset / 10, 1);
  std::string reason =
      fmt::format("a tenth of the {} at which it blew up", rules::number(at_onset));
  if (is_detector && batch > 0 && kRatePerImage * batch <= at_onset / 2) {
    rate = to_digits(kRatePerImage * batch, 3);
    reason = fmt::format("{} is {} times the usual rate for a batch of {}", rules::number(at_onset),
                         rules::number(to_digits(at_onset / rate, 2)), rules::number(batch));
    if (batch_setting) finding.where.push_back(config.place(*batch_setting, ""));
  } else if (at_onset < stated * 0.9) {
    // The run bore everything below this point of its warm-up, or is past its peak.
    rate = to_digits(at_onset / 3, 1);
    reason = fmt::format("it blew up at {}, below the peak of {}", rules::number(at_onset),
                         rules::number(stated));
  }
  const std::string note = fmt::format("try {}", rules::number(rate));
  if (const LoggedSetting* logged = log.messages.setting("learning_rate")) {
    Place place = rules::place_in_log(log, logged->source, note);
    const auto is_same = [&](const Place& other) {
      return other.file == place.file && other.line == place.line;
    };
    if (std::ranges::none_of(finding.where, is_same)) finding.where.push_back(std::move(place));
  } else if (rate_setting) {
    finding.where.push_back(config.place(*rate_setting, note));
  }
  finding.fixes = {
      {fmt::format("Try a peak learning rate of {}: {}.", rules::number(rate), reason)},
      {"Or warm up for longer, and clip the gradients."}};
  finding.facts.emplace_back("rate_to_try", rate);
}

}  // namespace whynan::diagnose
