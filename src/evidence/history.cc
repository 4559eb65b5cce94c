#include "evidence/history.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace whynan {
namespace {

constexpr std::size_t kCalmWindow = 8;
constexpr double kUpsetRatio = 30;
constexpr int kRecoverySteps = 64;

template <class Entry>
void append_and_thin(std::vector<Entry>& series, Entry entry) {
  if (series.size() == History::kCapacity) {
    constexpr std::size_t kEarly = 8;
    std::size_t kept = kEarly;
    for (std::size_t i = kEarly + 1; i < series.size(); ++i) {
      if (i >= series.size() / 2 || i % 2 == 1) series[kept++] = std::move(series[i]);
    }
    series.resize(kept);
  }
  series.push_back(std::move(entry));
}

}  // namespace

void History::add(const Reading& reading) {
  follow_upsets(reading);
  append_and_thin(readings_, reading);
}

void History::add(Weighing weighing) { append_and_thin(weighings_, std::move(weighing)); }

void History::follow_upsets(const Reading& reading) {
  double usual_loss = 0;
  double usual_gradient = 0;
  for (const Reading& calm : calm_) {
    usual_loss = std::max(usual_loss, std::abs(calm.loss));
    usual_gradient = std::max(usual_gradient, calm.gradient_peak);
  }
  const bool is_first = calm_.empty();
  const bool is_calm = is_first || (std::abs(reading.loss) <= kUpsetRatio * usual_loss &&
                                    !(reading.gradient_peak > kUpsetRatio * usual_gradient));
  // A single dip among wild readings is no recovery.
  is_newly_upset_ = is_first || (!is_calm && calm_streak_ > 1);
  if (is_newly_upset_) upset_step_ = reading.step;
  if (!is_calm) {
    calm_streak_ = 0;
    // A level that lasts this long without a failure is the new usual one.
    if (++wild_streak_ <= kRecoverySteps) return;
    calm_.clear();
  }
  wild_streak_ = 0;
  calm_.push_back(reading);
  if (calm_.size() > kCalmWindow) calm_.pop_front();
  if (calm_streak_ < kRecoverySteps) {
    ++calm_streak_;
  } else {
    upset_step_.reset();
  }
}

}  // namespace whynan
