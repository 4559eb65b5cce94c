#include "rules/step/excuse.h"

#include <string>
#include <string_view>
#include <vector>

#include "finding/names.h"
#include "rules/catalog.h"

namespace whynan::rules {
namespace {

Note note_for(Excuse why) {
  switch (why) {
    case Excuse::kMended:
      return {"note", "the program dealt with this gradient and trained on"};
    case Excuse::kCaught:
      return {"note", "the program caught this exception"};
    case Excuse::kFiltered:
      return {"note", "the program filters such results later, and other batches are sound"};
    case Excuse::kSideMetric:
      return {"note", "this is a side metric, and the model's output is finite"};
    case Excuse::kUnused:
      return {"note", "the program makes no use of this result"};
  }
  return {};
}

}  // namespace

void excuse(Finding& finding, Excuse why) {
  finding.role = Role::kWarning;
  finding.notes.push_back(note_for(why));
}

void withdraw_excuse_of_exception(Finding& finding) {
  if (std::erase(finding.notes, note_for(Excuse::kCaught)) == 0) return;
  const bool names_no_cause =
      finding.rule->lies_in == LiesIn::kProgram || finding.rule == &kUnexplained;
  finding.role = names_no_cause ? Role::kSymptom : Role::kCause;
}

}  // namespace whynan::rules
