#include "evidence/column.h"

#include <algorithm>
#include <cmath>

#include "numeric/sentinel.h"

namespace whynan {
namespace {

constexpr std::size_t kMostCodes = 32;
constexpr int kLowestExponent = -32;

// Surveys and instruments write rows of nines, at whatever width a field has.
bool is_code(double value) {
  static constexpr double kInTables[] = {-99,     -99.9,    -99.99,   999,     999.9,
                                         -999.99, 9999.9,   -9999.9,  32767,   65535,
                                         9999999, -9999999, 99999999, 9.97e36, 999999999};
  const double magnitude = std::abs(value);
  if (magnitude < 99) return false;
  if (std::ranges::find(kInTables, value) != std::end(kInTables)) return true;
  return magnitude >= 999 && is_sentinel(value);
}

}  // namespace

Cell Cell::of(double value) {
  if (std::isfinite(value)) return {Kind::kNumber, value};
  return {std::isnan(value) ? Kind::kNaN : Kind::kInfinite, value};
}

void Extent::add(double value, std::int64_t times) {
  merge({times, value, value, std::abs(value)});
}

void Extent::merge(const Extent& other) {
  count += other.count;
  low = std::min(low, other.low);
  high = std::max(high, other.high);
  least_magnitude = std::min(least_magnitude, other.least_magnitude);
}

double Extent::peak() const { return count == 0 ? 0 : std::max(-low, high); }

void ColumnSummary::add(const Cell& cell) {
  switch (cell.kind) {
    case Cell::Kind::kInfinite:
      ++infinite;
      return;
    case Cell::Kind::kNaN:
      ++nans;
      return;
    case Cell::Kind::kEmpty:
      ++empty;
      return;
    case Cell::Kind::kMarker:
      ++markers;
      return;
    case Cell::Kind::kText:
      ++texts;
      return;
    case Cell::Kind::kNumber:
      break;
  }
  ++numbers;
  if (cell.is_ambiguous) ++ambiguous;
  has_fractions = has_fractions || cell.value != std::trunc(cell.value);
  if (cell.value == 0) {
    ++zeros;
  } else if (is_code(cell.value) && (codes.size() < kMostCodes || codes.contains(cell.value))) {
    ++codes[cell.value];
  } else {
    const int last = static_cast<int>(by_magnitude.size()) - 1;
    const int bin = std::clamp((std::ilogb(cell.value) - kLowestExponent) / 2, 0, last);
    by_magnitude[static_cast<std::size_t>(bin)].add(cell.value);
  }
}

}  // namespace whynan
