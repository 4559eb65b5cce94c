#include "cli/explain.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "cli/suggestion.h"
#include "finding/names.h"
#include "rules/catalog.h"

namespace whynan::cli {
namespace {

using Rules = std::vector<const Rule*>;

constexpr std::size_t kSuggestions = 3;
constexpr std::size_t kShortestFragment = 3;

// The topic may be a part of the id, a misspelt id or kind, or a name under the wrong kind.
std::size_t distance_to(std::string_view topic, std::string_view id) {
  if (topic.size() >= kShortestFragment && id.find(topic) != std::string_view::npos) return 0;
  const auto name = [](std::string_view rule) { return rule.substr(rule.find('/') + 1); };
  return std::min({edit_distance(topic, id), edit_distance(topic, kind_of(id)),
                   edit_distance(name(topic), name(id))});
}

std::vector<std::string_view> nearest_ids(std::string_view topic, const Rules& all) {
  std::vector<std::pair<std::size_t, std::string_view>> near;
  for (const Rule* rule : all) {
    const std::size_t distance = distance_to(topic, rule->id);
    if (distance <= topic.size() / 3) near.emplace_back(distance, rule->id);
  }
  std::ranges::sort(near);
  near.resize(std::min(near.size(), kSuggestions));
  std::vector<std::string_view> ids(near.size());
  std::ranges::transform(near, ids.begin(), [](const auto& match) { return match.second; });
  return ids;
}

std::string table_of(const Rules& all) {
  std::size_t width = 0;
  for (const Rule* rule : all) width = std::max(width, rule->id.size());
  std::string table;
  for (const Rule* rule : all) {
    table += fmt::format("{:{}}  {}\n", rule->id, width, rule->summary);
  }
  return table;
}

std::string page_of(const Rule* rule) {
  std::string_view body = rule->explanation;
  while (body.starts_with('\n')) body.remove_prefix(1);
  while (body.ends_with('\n')) body.remove_suffix(1);
  return fmt::format("{}: {}\n\n{}\n", rule->id, rule->summary, body);
}

}  // namespace

Reply explain(std::string_view topic) {
  const Rules& all = rules::catalog();
  if (topic.empty()) return {table_of(all)};
  if (const auto rule = std::ranges::find(all, topic, &Rule::id); rule != all.end()) {
    return {page_of(*rule)};
  }

  const std::string_view kind = topic.ends_with('/') ? topic.substr(0, topic.size() - 1) : topic;
  Rules of_kind = all;
  std::erase_if(of_kind, [kind](const Rule* rule) { return kind_of(rule->id) != kind; });
  if (!of_kind.empty()) return {table_of(of_kind)};

  const std::vector<std::string_view> near = nearest_ids(topic, all);
  return refusal(fmt::format("no rule is called '{}'", topic),
                 near.empty() ? "`whynan explain` lists the rules"
                              : fmt::format("did you mean {}?", fmt::join(near, " or ")));
}

}  // namespace whynan::cli
