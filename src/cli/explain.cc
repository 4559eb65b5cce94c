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

using rules::RuleText;

constexpr std::size_t kSuggestions = 3;
constexpr std::size_t kShortestFragment = 3;

// The topic may be a part of the id, a misspelt id or kind, or a name under the wrong kind.
std::size_t distance_to(std::string_view topic, std::string_view id) {
  if (topic.size() >= kShortestFragment && id.find(topic) != std::string_view::npos) return 0;
  const auto name = [](std::string_view rule) { return rule.substr(rule.find('/') + 1); };
  return std::min({edit_distance(topic, id), edit_distance(topic, kind_of(id)),
                   edit_distance(name(topic), name(id))});
}

std::vector<std::string_view> nearest_ids(std::string_view topic,
                                          const std::vector<RuleText>& texts) {
  std::vector<std::pair<std::size_t, std::string_view>> near;
  for (const RuleText& text : texts) {
    const std::size_t distance = distance_to(topic, text.id);
    if (distance <= topic.size() / 3) near.emplace_back(distance, text.id);
  }
  std::ranges::sort(near);
  near.resize(std::min(near.size(), kSuggestions));
  std::vector<std::string_view> ids(near.size());
  std::ranges::transform(near, ids.begin(), [](const auto& match) { return match.second; });
  return ids;
}

std::string table_of(const std::vector<RuleText>& texts) {
  std::size_t width = 0;
  for (const RuleText& text : texts) width = std::max(width, text.id.size());
  std::string table;
  for (const RuleText& text : texts) {
    table += fmt::format("{:{}}  {}\n", text.id, width, text.summary);
  }
  return table;
}

std::string page_of(const RuleText& text) {
  std::string_view body = text.explanation;
  while (body.starts_with('\n')) body.remove_prefix(1);
  while (body.ends_with('\n')) body.remove_suffix(1);
  return fmt::format("{}: {}\n\n{}\n", text.id, text.summary, body);
}

}  // namespace

Reply explain(std::string_view topic) {
  const std::vector<RuleText> texts = rules::catalog();
  if (topic.empty()) return {table_of(texts)};
  if (const auto text = std::ranges::find(texts, topic, &RuleText::id); text != texts.end()) {
    return {page_of(*text)};
  }

  const std::string_view kind = topic.ends_with('/') ? topic.substr(0, topic.size() - 1) : topic;
  std::vector<RuleText> of_kind = texts;
  std::erase_if(of_kind, [kind](const RuleText& text) { return kind_of(text.id) != kind; });
  if (!of_kind.empty()) return {table_of(of_kind)};

  const std::vector<std::string_view> near = nearest_ids(topic, texts);
  return refusal(fmt::format("no rule is called '{}'", topic),
                 near.empty() ? "`whynan explain` lists the rules"
                              : fmt::format("did you mean {}?", fmt::join(near, " or ")));
}

}  // namespace whynan::cli
