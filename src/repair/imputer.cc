#include "repair/imputer.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace whynan::repair {
namespace {

std::uint64_t ordered_bits(double value) {
  constexpr std::uint64_t kSign = std::uint64_t{1} << 63;
  const auto bits = std::bit_cast<std::uint64_t>(value);
  return value < 0 ? ~bits : bits | kSign;
}

}  // namespace

void Imputer::add(double value) {
  ++count_;
  sum_ += value;
  if (how_ == Imputation::kMean) return;
  ++bins_.try_emplace(ordered_bits(value) >> dropped_bits_, Bin{value}).first->second.count;
  while (bins_.size() > std::max<std::size_t>(capacity_, 2)) halve_precision();
}

void Imputer::halve_precision() {
  std::map<std::uint64_t, Bin> merged;
  for (const auto& [key, bin] : bins_) {
    Bin& into = merged[key >> 1];
    into = {bin.count > into.count ? bin.value : into.value, into.count + bin.count};
  }
  bins_ = std::move(merged);
  ++dropped_bits_;
}

double Imputer::value_at(std::int64_t rank) const {
  auto bin = bins_.begin();
  while ((rank -= bin->second.count) >= 0) ++bin;
  return bin->second.value;
}

std::optional<double> Imputer::result() const {
  if (count_ == 0) return {};
  if (how_ == Imputation::kMean)
    return static_cast<double>(sum_ / static_cast<long double>(count_));
  if (how_ == Imputation::kMedian)
    return std::midpoint(value_at((count_ - 1) / 2), value_at(count_ / 2));
  return std::ranges::max_element(bins_, {}, [](const auto& bin) { return bin.second.count; })
      ->second.value;
}

}  // namespace whynan::repair
