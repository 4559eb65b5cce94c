#include "rules/curves/growth.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "evidence/thresholds.h"

namespace whynan::rules {
namespace {

constexpr std::size_t kCalmWindow = 20;
constexpr std::size_t kStartWindow = 5;

std::span<const double> up_to(std::span<const double> values, std::size_t end, std::size_t count) {
  return values.first(end).last(std::min(end, count));
}

// The end of the last valley of the smoothed series.
std::size_t end_of_valley(std::span<const double> values) {
  const std::size_t window = values.size() >= 2 * kCalmWindow ? 5 : values.size() >= 8 ? 3 : 1;
  const double wild = thresholds::kBlownUpCurve * std::abs(starting_level(values));
  std::size_t end = values.size() - 1;
  double lowest = median_of(up_to(values, end, window));
  for (std::size_t at = end - 1, patience = kCalmWindow; at >= window && patience > 0; --at) {
    const double level = median_of(up_to(values, at, window));
    if (level < lowest - 0.1 * std::abs(lowest)) {
      lowest = level;
      end = at;
      patience = kCalmWindow;
    } else if (level <= wild) {
      --patience;
    }
  }
  return end;
}

}  // namespace

double median_of(std::span<const double> values) {
  if (values.empty()) return 0;
  std::vector<double> sorted(values.begin(), values.end());
  const auto middle = sorted.begin() + (std::ssize(sorted) - 1) / 2;
  std::ranges::nth_element(sorted, middle);
  return *middle;
}

double starting_level(std::span<const double> values) {
  if (values.empty()) return 0;
  // A short series may be blowing up from its second value on.
  return std::ranges::max(
      values.first(std::clamp<std::size_t>(values.size() / 8, 1, kStartWindow)));
}

std::optional<Rise> final_rise(std::span<const double> values) {
  if (values.size() < 2) return {};
  const std::size_t valley = end_of_valley(values);
  // Early in a run the loss falls fast, and that is no noise.
  const auto calm = up_to(values, valley, std::clamp<std::size_t>(valley / 2, 3, kCalmWindow));
  const double level = median_of(calm);
  std::vector<double> deviations(calm.size());
  std::ranges::transform(calm, deviations.begin(), [&](double it) { return std::abs(it - level); });
  const double noise = 6 * median_of(deviations);
  const double unit = level > 0 ? level : std::max({-level, noise, 1.0});
  const double ceiling = level + std::max(0.4 * unit, noise);

  // Updates that overshoot swing back and forth, so one dip does not end a steep rise.
  const auto is_raised = [&](std::size_t at) {
    const double steep = ceiling + (at + 1 == values.size() ? 1000 : 3) * unit;
    return values[at] > ceiling || (at > valley && values[at - 1] > steep);
  };
  std::size_t onset = values.size();
  while (onset > 1 && is_raised(onset - 1)) --onset;
  if (onset == values.size()) return {};
  // A steady drift may cross the ceiling a little before the trouble.
  while (onset + 1 < values.size() && values[onset] < level + unit &&
         values[onset] < values[onset - 1] + 0.15 * unit) {
    ++onset;
  }
  const auto raised = values.subspan(onset);
  const auto peak =
      onset + static_cast<std::size_t>(std::ranges::max_element(raised) - raised.begin());
  // The noise of small batches has a long tail.
  const double reach =
      std::min(3 * (std::ranges::max(calm) - level), 3 * thresholds::kBlownUpCurve * unit);
  if (raised.size() < 6 && values[peak] < level + reach) return {};
  return Rise{onset, peak, raised.size(), level, 1 + (values[peak] - level) / unit};
}

}  // namespace whynan::rules
