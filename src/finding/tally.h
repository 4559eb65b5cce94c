#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "finding/finding.h"

namespace whynan {

// The fact by which a report shows `Finding::count`.
inline constexpr const char* kCountFact = "count";

// Folds many findings of one sort into one, with a count and its first places. The result does not
// depend on the order of adding and merging, so any split of the work gives the same report.
class Tally {
 public:
  static constexpr std::size_t kPlaces = 20;

  // Findings are of one sort if their rule, role and `sort` are equal. `finding.where.front()` is
  // where the defect is; the text and any further places come from the one that is first in its
  // file. `count` is the number of defects that this finding stands for.
  void add(Finding finding, const std::string& sort = {}, std::int64_t count = 1);
  void merge(Tally other);

  bool is_empty() const { return groups_.empty(); }

  std::vector<Finding> findings() const;

 private:
  struct Group {
    Finding first;
    std::vector<Place> places;
    std::int64_t count = 0;
  };

  static void absorb(Group& group, Group other);

  std::map<std::tuple<std::string, Role, std::string>, Group> groups_;

 public:
  // For `scan/packing.h`.
  auto members() { return std::tie(groups_); }
};

}  // namespace whynan
