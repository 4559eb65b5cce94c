#include "investigate/verify.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "investigate/remedies.h"
#include "rules/wording.h"

namespace whynan {
namespace {

// Each costs about one step.
constexpr int kMostTrials = 3;

enum class Verdict {
  kSaysNothing,
  kFails,
  kIsFinite,  // But there is no loss, or no live gradient, to show for it.
  kProves,
};

bool is_finite(const Stats& stats) { return stats.nan + stats.pos_inf + stats.neg_inf == 0; }

std::int64_t count_alive(const Trial& trial) {
  return std::ranges::count_if(trial.gradients,
                               [](const Stats& stats) { return stats.zeros < stats.count; });
}

std::string_view type_of(std::string_view error) { return error.substr(0, error.find(':')); }

Verdict weigh(const Trial& trial, const Sighting& sighting) {
  if (trial.is_refused) return Verdict::kSaysNothing;
  if (!trial.error.empty()) {
    // Another error may come from the way in which the change was made.
    const bool is_the_same =
        sighting.harm == Harm::kError && type_of(trial.error) == type_of(sighting.error);
    return is_the_same ? Verdict::kFails : Verdict::kSaysNothing;
  }
  if (!std::isfinite(trial.loss.value_or(0)) || !std::ranges::all_of(trial.results, is_finite)) {
    return Verdict::kFails;
  }
  if (!std::ranges::all_of(trial.gradients, is_finite)) {
    // An evaluation never takes these gradients.
    return sighting.harm == Harm::kEvaluation ? Verdict::kIsFinite : Verdict::kFails;
  }
  return trial.loss && count_alive(trial) > 0 ? Verdict::kProves : Verdict::kIsFinite;
}

std::string proof_of(const Trial& trial, const Sighting& sighting) {
  return fmt::format(
      "{} fails again as it was; with the first fix its loss is {} and its {} finite, {} of {} "
      "gradients not 0",
      sighting.harm == Harm::kEvaluation ? "the batch" : fmt::format("step {}", sighting.step),
      rules::number(trial.loss.value_or(0)),
      sighting.harm == Harm::kWeights ? "update is" : "gradients are", count_alive(trial),
      trial.gradients.size());
}

std::string describe(const Trial& trial, Verdict verdict) {
  if (verdict == Verdict::kIsFinite) {
    if (!trial.loss) return "that part is then finite, but the step is not known up to its loss";
    return "the loss is then finite, but no live gradient is left to prove it";
  }
  if (!trial.error.empty()) return "the step still fails with " + rules::headline(trial.error);
  const double loss = trial.loss.value_or(0);
  if (!std::isfinite(loss)) return "the loss is still " + rules::number(loss);
  return std::ranges::all_of(trial.gradients, is_finite) ? "the results are still not finite"
                                                         : "the gradients are not finite";
}

Fix fix_of(const Remedy& remedy, const Trial& trial, bool verified) {
  return {rules::capitalised(remedy.action) + ".", verified, trial.changed_line};
}

}  // namespace

void verify_fixes(Bench& bench, const History& history, const rules::Inquiry& inquiry,
                  Finding& finding) {
  const Remedies remedies = remedies_for(finding.rule, inquiry);
  if (remedies.empty()) return;
  const Sighting& sighting = inquiry.sighting;
  const auto attempt = [&](const Experiment& experiment) {
    Trial trial = bench.attempt(experiment);
    // An update is repeated on its own, after a loss that the watch has seen.
    if (sighting.harm == Harm::kWeights && !trial.loss && !history.readings().empty()) {
      trial.loss = history.readings().back().loss;
    }
    return trial;
  };
  if (weigh(attempt({}), sighting) != Verdict::kFails) return;

  int trials = 0;
  bool is_in_doubt = false;
  bool has_partial_cure = false;
  std::vector<Note> notes;
  for (const Remedy& remedy : remedies) {
    if (trials == kMostTrials) break;
    const Trial trial = attempt(remedy.experiment);
    trials += trial.is_refused ? 0 : 1;
    const Verdict verdict = weigh(trial, sighting);
    if (verdict == Verdict::kSaysNothing) continue;
    if (verdict == Verdict::kProves) {
      if (remedy.is_complete) finding.fixes.clear();
      finding.fixes.insert(finding.fixes.begin(), fix_of(remedy, trial, true));
      notes.push_back({"proved", proof_of(trial, sighting)});
      is_in_doubt = false;
      break;
    }
    notes.push_back({"tried", fmt::format("{}: {}", remedy.action, describe(trial, verdict))});
    if (verdict == Verdict::kIsFinite && !std::exchange(has_partial_cure, true)) {
      finding.fixes.push_back(fix_of(remedy, trial, false));
    }
    is_in_doubt |= verdict == Verdict::kFails && remedy.tests_the_diagnosis;
  }
  finding.notes.insert(finding.notes.end(), notes.begin(), notes.end());
  if (is_in_doubt && !has_partial_cure) {
    finding.confidence =
        finding.confidence == Confidence::kProven ? Confidence::kLikely : Confidence::kPossible;
  }
}

}  // namespace whynan
