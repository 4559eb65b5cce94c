#include "rules/checkpoint/weight_growth.h"

#include <algorithm>
#include <map>

#include "evidence/thresholds.h"
#include "rules/checkpoint/roles.h"

namespace whynan::rules {
namespace {

// Biases start at 0, and any weight may healthily grow to about this.
constexpr double kOrdinaryPeak = 0.25;
constexpr double kLeastStep = 2;
constexpr std::size_t kMostCalmSaves = 1;

struct Reading {
  std::size_t save;
  const Checkpoint* file;
  const SavedTensor* tensor;
};

double level_of(const Reading& reading) { return std::max(reading.tensor->peak(), kOrdinaryPeak); }

std::optional<WeightGrowth> growth_in(std::span<const Save> saves,
                                      const std::vector<Reading>& readings) {
  const auto rises = [&](std::size_t at) {
    return level_of(readings[at]) >= kLeastStep * level_of(readings[at - 1]);
  };
  for (std::size_t start = 1, end = 1; start < readings.size(); start = end + 1) {
    end = start;
    while (end < readings.size() && rises(end)) ++end;
    const double base = level_of(readings[start - 1]);
    const double factor = level_of(readings.back()) / base;
    const bool is_excused =
        saves[readings[start - 1].save].point.step == 0 || readings.size() - end > kMostCalmSaves;
    const double least =
        is_excused ? thresholds::kLeastEarlyCheckpointGrowth : thresholds::kLeastCheckpointGrowth;
    if (level_of(readings[end - 1]) / base < least || factor < least) continue;
    WeightGrowth growth{
        readings[start].save, readings[start].file, readings[start].tensor, {}, factor};
    for (std::size_t at = start - 1; at < readings.size(); ++at) {
      growth.peaks.push_back(readings[at].tensor->peak());
    }
    return growth;
  }
  return {};
}

}  // namespace

std::optional<WeightGrowth> find_weight_growth(std::span<const Save> saves) {
  std::map<std::string_view, std::vector<Reading>> by_name;
  for (std::size_t at = 0; at < saves.size(); ++at) {
    if (saves[at].is_damaged()) continue;
    for (const Checkpoint* file : saves[at].files) {
      for (const SavedTensor& tensor : file->tensors) {
        if (!is_parameter(tensor.role)) continue;
        std::vector<Reading>& readings = by_name[tensor.name];
        if (readings.empty() || readings.back().save < at) readings.push_back({at, file, &tensor});
      }
    }
  }
  const auto rank = [](const WeightGrowth& growth) {
    return std::pair(growth.onset, -growth.peaks[1] / std::max(growth.peaks[0], kOrdinaryPeak));
  };
  std::optional<WeightGrowth> first;
  double factor = 0;
  for (const auto& [name, readings] : by_name) {
    const auto growth = growth_in(saves, readings);
    if (!growth) continue;
    factor = std::max(factor, growth->factor);
    if (!first || rank(*growth) < rank(*first)) first = growth;
  }
  if (first) first->factor = factor;
  return first;
}

}  // namespace whynan::rules
