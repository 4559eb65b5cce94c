#include "investigate/investigate.h"

#include <algorithm>

#include "blame/ancestry.h"
#include "blame/harm.h"
#include "evidence/error_words.h"
#include "investigate/bench.h"
#include "investigate/curves.h"
#include "investigate/data.h"
#include "investigate/repeats.h"
#include "investigate/samples.h"
#include "investigate/targets.h"
#include "investigate/verify.h"
#include "numeric/dtype.h"
#include "rules/step/judge.h"

namespace whynan {
namespace {

using blame::Origin;
using Kind = blame::Mechanism::Kind;

constexpr std::size_t kMaxMends = 6;

// Data flow between whole tensors may lead to a bad value that is dropped element by element. The
// true origin is the one whose mending cures the step.
void choose_origin(Bench& bench, const std::vector<Origin>& origins, rules::Inquiry& inquiry) {
  inquiry.origin = origins.front();
  const auto masks = std::ranges::find_if(origins, &Origin::is_mask);
  const auto unmeant = static_cast<std::size_t>(masks - origins.begin());
  const bool has_harmful_mask = masks != origins.end() && masks->turn;
  if (unmeant == 0 || (unmeant == 1 && !has_harmful_mask)) return;

  Experiment experiment = bench.baseline();
  for (std::size_t i = 0; i < std::min(unmeant, kMaxMends); ++i) {
    experiment.replace_non_finite = {origins[i].value};
    if (bench.test(experiment) == Outcome::kCured) {
      inquiry.origin = origins[i];
      return;
    }
  }
  if (!has_harmful_mask) {
    // One line in a loop, or one overflow after another, is still one cause.
    inquiry.has_rival_origins =
        !inquiry.growth && std::any_of(origins.begin(), masks, [&](const Origin& other) {
          if (!other.op || !origins.front().op) return false;
          const Source& first = inquiry.trace.op(*origins.front().op).source;
          const Source& rival = inquiry.trace.op(*other.op).source;
          return rival.file != first.file || rival.line != first.line;
        });
    return;
  }
  experiment.replace_non_finite.clear();
  for (auto origin = origins.begin(); origin != masks; ++origin)
    experiment.replace_non_finite.push_back(origin->value);
  const std::vector<Origin> left = blame::origins_of_harm(bench.run(experiment), bench.sighting());
  if (!left.empty() && left.front().is_mask) inquiry.origin = *masks;
}

bool may_be_rounding(const rules::Inquiry& inquiry, const Origin& origin) {
  const Kind kind = inquiry.mechanism.kind;
  const bool depends_on_digits = kind == Kind::kZero || kind == Kind::kNegative ||
                                 kind == Kind::kOverflow || kind == Kind::kOutOfRange;
  return depends_on_digits && !inquiry.growth && inquiry.sighting.harm != Harm::kWeights &&
         std::ranges::any_of(blame::ancestors_of(inquiry.trace, origin.value),
                             [&](ValueId id) { return is_half(inquiry.trace.value(id).dtype); });
}

// Once the weights are ruined, any sample fails; naming one would mislead.
bool may_be_due_to_samples(const rules::Inquiry& inquiry, const Origin& origin) {
  if (inquiry.sighting.harm == Harm::kWeights || inquiry.mechanism.kind == Kind::kUninitialised)
    return false;
  if (const Value* value = inquiry.handed_in()) {
    return origin.is_mask || value->provenance == Provenance::kData;
  }
  return !inquiry.growth ||
         !(inquiry.growth->is_runaway || inquiry.mechanism.comes_from_magnitude());
}

void follow_up(Bench& bench, const History& history, rules::Inquiry& inquiry) {
  if (!inquiry.origin) return;
  const Origin origin = *inquiry.origin;
  inquiry.mechanism = blame::mechanism_of(inquiry.trace, origin);
  if (may_be_due_to_samples(inquiry, origin))
    inquiry.samples = find_samples(bench, inquiry.trace, origin);
  if (may_be_rounding(inquiry, origin)) {
    Experiment wider = bench.baseline();
    wider.widen = true;
    inquiry.wider_type_cures = bench.test(wider) == Outcome::kCured;
  }
  look_for_absurd_data(bench, history, inquiry);
  reload_suspect_batch(bench, inquiry);
  look_for_long_samples(bench, inquiry);
  look_for_accepted_target(bench, history, inquiry);
}

// A repeat that shows no failure leaves these three without anything to explain.
bool needs_a_failing_repeat(const Sighting& sighting, const Trace& trace) {
  if (sighting.excuse) return true;
  if (sighting.harm == Harm::kGradient && sighting.loss_scale) return trace.error.empty();
  if (sighting.harm == Harm::kEvaluation) return trace.has_bad_target();
  return sighting.harm == Harm::kError && (!trace.error.empty() || !sounds_numeric(sighting.error));
}

}  // namespace

std::vector<Finding> investigate(Subject& subject, const Sighting& sighting,
                                 const History& history) {
  Bench bench(subject, sighting);
  rules::Inquiry inquiry{.sighting = sighting};
  if (sighting.harm == Harm::kLoading) {
    inquiry.reloading = {.trace = bench.run({.action = Experiment::Action::kReload, .batch = 0})};
    return inquiry.reloading->trace.error.empty() ? std::vector<Finding>{} : rules::judge(inquiry);
  }

  inquiry.growth = blame::growth_in(history);
  inquiry.trace = bench.run(bench.baseline());
  std::vector<Origin> origins = blame::origins_of_harm(inquiry.trace, sighting);
  if (origins.empty()) {
    if (needs_a_failing_repeat(sighting, inquiry.trace)) return {};
    bench.baseline().poison_new_memory = true;
    Trace poisoned = bench.run(bench.baseline());
    origins = blame::origins_of_harm(poisoned, sighting);
    const bool reads_new_memory =
        !origins.empty() &&
        blame::mechanism_of(poisoned, origins.front()).kind == Kind::kUninitialised;
    if (!reads_new_memory) {
      if (sighting.harm == Harm::kError) return {};
      bench.baseline().poison_new_memory = false;
      if (inquiry.trace.gaps.empty()) inquiry.repeats = repeat_again(bench, inquiry.trace);
      return rules::judge(inquiry);
    }
    inquiry.trace = std::move(poisoned);
  }
  choose_origin(bench, origins, inquiry);
  follow_up(bench, history, inquiry);
  std::vector<Finding> findings = rules::judge(inquiry);
  if (findings.empty()) return findings;
  Finding& top = findings.front();
  verify_fixes(bench, history, inquiry, top);
  const bool blew_up = inquiry.growth && top.rule->lies_in == LiesIn::kUpdates;
  top.pictures = curves_of(history, inquiry.sighting,
                           blew_up ? std::optional(inquiry.growth->onset) : std::nullopt);
  return findings;
}

}  // namespace whynan
