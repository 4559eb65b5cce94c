#include "investigate/curves.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

namespace whynan {

std::vector<Picture> curves_of(const History& history, const Sighting& sighting,
                               std::optional<std::int64_t> onset) {
  std::vector<Picture> pictures;
  const auto add = [&](std::string title, double Reading::* series, Harm harm) {
    CurvePicture curve{.title = std::move(title)};
    curve.points.reserve(history.readings().size());
    for (const Reading& reading : history.readings()) {
      curve.points.push_back({static_cast<double>(reading.step), reading.*series});
    }
    if (onset) curve.onset = static_cast<double>(*onset);
    // An adapter leaves at 0 what it could not read.
    const auto was_read = [](const auto& point) { return point[1] != 0; };
    if (std::ranges::count_if(curve.points, was_read) < 2) return;
    const auto step = static_cast<double>(sighting.step);
    if (sighting.harm == harm && step > curve.points.back()[0]) curve.points.push_back({step, NAN});
    pictures.emplace_back(std::move(curve));
  };
  add("loss", &Reading::loss, Harm::kLoss);
  add("largest gradient", &Reading::gradient_peak, Harm::kGradient);
  return pictures;
}

}  // namespace whynan
