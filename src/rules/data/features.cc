#include "rules/data/features.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "rules/wording.h"

namespace whynan::rules {
namespace {

// In powers of two. No measurement reaches 1e18; a record 10,000 times above all others upsets the
// training, and one 1,000 times above them may.
constexpr int kAbsurdExponent = 60;
constexpr int kHarmfulGap = 13;
constexpr int kSuspectGap = 10;

// The lowest exponent above an empty stretch of `gap` powers of two that few records lie beyond.
int outlying_exponent(const FeatureProfile& profile, int gap) {
  constexpr std::int64_t kUsualPerOutlier = 9;
  std::int64_t above = 0;
  for (const auto& [exponent, group] : profile.peaks) above += group.records;
  std::int64_t below = 0;
  int previous = 0;
  for (const auto& [exponent, group] : profile.peaks) {
    if (exponent - previous >= gap && below >= kUsualPerOutlier * above) {
      return std::min(exponent, kAbsurdExponent);
    }
    previous = exponent;
    below += group.records;
    above -= group.records;
  }
  return kAbsurdExponent;
}

// None for a code that is an ordinary value here, as -32768 is in 16-bit audio.
std::optional<Role> role_of_sentinel(const FeatureProfile& profile, double value) {
  constexpr double kMargin = 4;
  if (std::ilogb(value) >= kAbsurdExponent) return Role::kCause;
  const bool stands_out = value < kMargin * profile.min || value > kMargin * profile.max;
  if (profile.peaks.empty() || !stands_out) return {};
  // In most records it is padding, and among integers it may be an id.
  const bool may_be_meant = profile.sentinels.at(value).records * 2 > profile.records ||
                            (profile.is_integer && value > 0);
  return may_be_meant ? Role::kWarning : Role::kCause;
}

void report(const FeatureProfile::Group& group, Role role, std::string_view why, Place place,
            Tally& findings) {
  std::int64_t count = group.records - static_cast<std::int64_t>(group.first.size()) + 1;
  for (const auto& [record, value] : group.first) {
    place.record = record;
    place.note = "it holds " + number(value);
    findings.add(
        {.rule = std::string(kAbsurdFeature.id),
         .role = role,
         .message =
             fmt::format("`{}` holds {} in record {}, {}", place.field, number(value), record, why),
         .where = {place},
         .facts = {{"value", value}},
         .fixes = {{"Treat it as missing, or correct its unit, where the records are written."}}},
        place.field + std::string(why), count);
    count = 1;
  }
}

}  // namespace

std::optional<Finding> check_finite(std::span<const float> values, Place place) {
  const auto is_bad = [](float value) { return !std::isfinite(value); };
  const auto first = std::ranges::find_if(values, is_bad);
  if (first == values.end()) return {};
  place.note = share(std::ranges::count_if(values, is_bad), std::ssize(values), "not finite");
  return Finding{
      .rule = std::string(kNonFiniteFeature.id),
      .confidence = Confidence::kProven,
      .message = fmt::format("`{}` holds {} in record {}", place.field, number(*first),
                             place.record.value_or(0)),
      .where = {place},
      .facts = {{"position", static_cast<std::int64_t>(first - values.begin())}},
      .fixes = {{"Fill in the value where the records are written, or drop the record with "
                 "`--fix OUT`."}}};
}

void check_magnitudes(const FeatureProfile& profile, const Place& place, Tally& findings) {
  for (const auto& [value, group] : profile.sentinels) {
    if (const auto role = role_of_sentinel(profile, value)) {
      report(group, *role, "a common code for \"missing\"", place, findings);
    }
  }
  if (profile.is_integer) return;  // Hashes and times are as large as they like.
  const int harmful = outlying_exponent(profile, kHarmfulGap);
  const int suspect = outlying_exponent(profile, kSuspectGap);
  for (const auto& [exponent, group] : profile.peaks) {
    if (exponent < suspect) continue;
    report(group, exponent >= harmful ? Role::kCause : Role::kWarning, "which is far out of line",
           place, findings);
  }
}

bool HarmfulValues::contains(double value) const {
  return !std::isfinite(value) || (magnitude && std::abs(value) >= *magnitude) ||
         std::ranges::find(sentinels, value) != sentinels.end();
}

HarmfulValues harmful_values(const FeatureProfile& profile) {
  HarmfulValues harmful;
  for (const auto& [value, group] : profile.sentinels) {
    if (role_of_sentinel(profile, value) == Role::kCause) harmful.sentinels.push_back(value);
  }
  if (!profile.is_integer) {
    harmful.magnitude = std::ldexp(1.0, outlying_exponent(profile, kHarmfulGap));
  }
  return harmful;
}

const RuleText kNonFiniteFeature{"input/non-finite-feature", "a record holds NaN or an infinity",
                                 R"(
A float feature of an Example or a SequenceExample is not finite. TensorFlow
parses it without complaint, and the first batch that uses it has a NaN loss.
Unless the records are shuffled, that is the same step in every run.

To confirm it, skip to the record that the report names in a TFRecordDataset,
and print it with tf.train.Example.FromString.

Fill in the value where the records are written. `--fix` drops the record. If
the model leaves such values out on purpose, pass `--ignore` with this rule.
)"};

const RuleText kAbsurdFeature{"input/absurd-feature",
                              "a record holds a sentinel or a value far out of line", R"(
-9999, 9.97e36 and the largest float are common codes for "missing", and a wrong
unit has the same effect: one huge update, or an overflow. A code is reported
when it lies far outside the other values of its key in the same file; any other
float when a few records exceed all the rest a thousandfold, or from 1e18 up.
A code in most records is taken for padding, and is a warning.

To confirm it, print the record that the report names beside its neighbours.

Turn such codes into missing values and fill them in where the records are
written. `--fix` drops the records for which this is a cause.
)"};

}  // namespace whynan::rules
