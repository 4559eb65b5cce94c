#include "rules/wording.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cmath>

namespace whynan::rules {

std::string number(double value) {
  if (std::isnan(value)) return "NaN";
  if (value == 0) return "0";
  const bool is_whole = value == std::floor(value) && std::abs(value) < 1e6;
  return is_whole ? fmt::format("{:.0f}", value) : fmt::format("{:.4g}", value);
}

std::string badness(const Stats& stats) {
  const std::string infinity = stats.pos_inf > 0 ? "inf" : "-inf";
  if (stats.pos_inf + stats.neg_inf == 0) return "NaN";
  return stats.nan > 0 ? "NaN or " + infinity : infinity;
}

std::string share(std::int64_t some, std::int64_t all, std::string_view what) {
  if (all == 1) return fmt::format("the value is {}", what);
  if (some == all) return fmt::format("all {} values are {}", all, what);
  return fmt::format("{} of {} values {} {}", some, all, some == 1 ? "is" : "are", what);
}

std::string bad_share(const Stats& stats) {
  return share(stats.nan + stats.pos_inf + stats.neg_inf, stats.count, badness(stats));
}

std::string title(const Trace& trace, const Op& op) {
  if (op.forward) return fmt::format("the derivative of `{}`", trace.op(*op.forward).name);
  return fmt::format("`{}`", op.name);
}

std::string name_samples(const Batch& batch, const std::vector<int>& rows) {
  constexpr std::size_t kNamed = 4;
  if (rows.empty()) return "the batch";
  if (rows.size() > kNamed && static_cast<int>(rows.size()) == batch.size) {
    return "every sample of the batch";
  }
  const bool has_ids = batch.knows_samples(rows);
  std::string text = has_ids ? "sample" : "row";
  text += rows.size() > 1 ? "s " : " ";
  for (std::size_t i = 0; i < std::min(rows.size(), kNamed); ++i) {
    if (i > 0) text += i + 1 == rows.size() ? " and " : ", ";
    text += std::to_string(has_ids ? batch.samples.at(static_cast<std::size_t>(rows[i])) : rows[i]);
  }
  if (rows.size() > kNamed) text += fmt::format(" and {} more", rows.size() - kNamed);
  return has_ids ? text : text + " of the batch";
}

std::string capitalised(std::string text) {
  if (!text.empty()) text[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(text[0])));
  return text;
}

std::string headline(const std::string& error) {
  constexpr std::size_t kLongest = 240;
  const std::string line = error.substr(0, error.find('\n'));
  return line.size() > kLongest ? line.substr(0, kLongest) + "..." : line;
}

Place place_at(const Source& source, std::string note) {
  Place place{.file = source.file, .note = std::move(note)};
  if (source.line > 0) place.line = source.line;
  if (!source.text.empty()) place.excerpt = Excerpt{source.text, source.begin, source.end};
  return place;
}

Place place_of(const Trace& trace, const Op& op, std::string note) {
  const Op& written = op.forward ? trace.op(*op.forward) : op;
  Place place = place_at(written.source, std::move(note));
  place.phase = op.phase;
  place.module = written.module;
  place.transform = written.transform;
  if (written.op_class != OpClass::kStatement) place.op = written.name;
  return place;
}

void relate(Finding& finding, Place place) {
  const auto is_same = [&](const Place& other) {
    return other.file == place.file && other.line == place.line && other.excerpt == place.excerpt &&
           other.module == place.module && other.tensor == place.tensor &&
           (other.op == place.op || other.note == place.note);
  };
  if (std::ranges::none_of(finding.where, is_same)) finding.where.push_back(std::move(place));
}

}  // namespace whynan::rules
