#include "finding/tally.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace whynan {
namespace {

auto order_of(const Place& place) {
  return std::tie(place.file, place.record, place.line, place.sample, place.field, place.note);
}

bool is_before(const Place& one, const Place& other) { return order_of(one) < order_of(other); }

bool is_same_sample(const Place& one, const Place& other) {
  return one.file == other.file && one.record == other.record && one.sample == other.sample;
}

}  // namespace

void Tally::add(Finding finding, const std::string& sort, std::int64_t count) {
  if (finding.where.empty()) finding.where.emplace_back();
  Group& group = groups_[{std::string(finding.rule->id), finding.role, sort}];
  std::vector<Place> places{finding.where.front()};
  absorb(group, {std::move(finding), std::move(places), count});
}

void Tally::merge(Tally other) {
  for (auto& [key, group] : other.groups_) absorb(groups_[key], std::move(group));
}

void Tally::absorb(Group& group, Group other) {
  const bool leads =
      group.places.empty() || std::tuple(order_of(other.places.front()), other.first.message) <
                                  std::tuple(order_of(group.places.front()), group.first.message);
  // Only one finding of each sample has its picture.
  if (!group.places.empty() && is_same_sample(group.places.front(), other.places.front())) {
    if (other.first.pictures.empty()) other.first.pictures = group.first.pictures;
    if (group.first.pictures.empty()) group.first.pictures = other.first.pictures;
  }
  if (leads) group.first = std::move(other.first);
  group.count += other.count;
  for (Place& place : other.places) {
    const auto next = std::ranges::lower_bound(group.places, place, is_before);
    if (next != group.places.end() && !is_before(place, *next)) continue;
    group.places.insert(next, std::move(place));
    if (group.places.size() > kPlaces) group.places.pop_back();
  }
}

std::vector<Finding> Tally::findings() const {
  std::vector<Finding> findings;
  for (const auto& [key, group] : groups_) {
    Finding& finding = findings.emplace_back(group.first);
    finding.where.insert(finding.where.end(), group.places.begin() + 1, group.places.end());
    std::erase_if(finding.facts, [](const auto& fact) { return fact.first == kCountFact; });
    finding.count = group.count;
    finding.facts.emplace_back(kCountFact, group.count);
    if (group.count > 1) {
      finding.notes.insert(finding.notes.begin(), {"count", fmt::format("{} in all", group.count)});
    }
  }
  return findings;
}

}  // namespace whynan
