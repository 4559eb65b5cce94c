#include "rules/step/context.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "rules/step/excuse.h"
#include "rules/wording.h"

namespace whynan::rules {
namespace {

std::string describe_turn(const Trace& trace, const Op& op) {
  const bool is_binary = op.inputs.size() >= 2 && op.inputs[0].witness && op.inputs[1].witness;
  const char* sign = op.op_class == OpClass::kMultiply ? "*"
                     : op.op_class == OpClass::kDivide ? "/"
                                                       : nullptr;
  if (!is_binary || !sign || op.inputs.size() > 2) return title(trace, op) + " makes NaN of it";
  return fmt::format("{} {} {} gives NaN", number(op.inputs[0].witness.value_or(0)), sign,
                     number(op.inputs[1].witness.value_or(0)));
}

std::string describe_path(const Inquiry& inquiry, const blame::Origin& origin) {
  const Trace& trace = inquiry.trace;
  const Value& value = trace.value(origin.value);
  std::string path;
  if (origin.op && value.is_bad()) {
    path = fmt::format("{} gives {}, ", title(trace, trace.op(*origin.op)), badness(value.stats));
  } else if (value.is_bad()) {
    path = fmt::format("{} {}, ", origin.is_mask ? "a mask holds" : "the step takes in",
                       badness(value.stats));
  }
  if (origin.turn) path += describe_turn(trace, trace.op(*origin.turn)) + ", ";
  return path + describe_harm(inquiry);
}

bool has_note(const Finding& finding, std::string_view label) {
  return std::ranges::any_of(finding.notes, [&](const Note& note) { return note.label == label; });
}

}  // namespace

std::string describe_harm(const Inquiry& inquiry) {
  const Sighting& sighting = inquiry.sighting;
  const auto& targets = inquiry.trace.targets;
  const auto bad =
      std::ranges::find_if(targets, [&](ValueId id) { return inquiry.trace.value(id).is_bad(); });
  const std::string state =
      bad == targets.end() ? "not finite" : badness(inquiry.trace.value(*bad).stats);
  switch (sighting.harm) {
    case Harm::kLoss:
      return "the loss is " + state;
    case Harm::kGradient:
      return fmt::format("the gradient of `{}` is {}", sighting.tensor, state);
    case Harm::kWeights:
      return fmt::format("the update makes `{}` {}", sighting.tensor, state);
    case Harm::kNormStatistics:
      return fmt::format("`{}` is {}", sighting.tensor, state);
    case Harm::kEvaluation:
      return "the result is " + state;
    case Harm::kError:
    case Harm::kLoading:
      break;
  }
  return "the program fails with " + headline(sighting.error);
}

void add_samples(const Batch& batch, const std::vector<int>& rows, Finding& finding) {
  constexpr std::size_t kPlaces = 8;
  if (rows.empty()) return;
  if (finding.where.empty()) finding.where.emplace_back();
  finding.facts.emplace_back("batch_size", std::int64_t{batch.size});
  finding.facts.emplace_back("bad_samples", static_cast<std::int64_t>(rows.size()));
  if (!batch.knows_samples(rows)) {
    finding.facts.emplace_back("row", std::int64_t{rows.front()});
    return;
  }
  const bool is_whole_batch = rows.size() > 4 && std::cmp_equal(rows.size(), batch.size);
  for (std::size_t i = 0; i < std::min(rows.size(), is_whole_batch ? 1 : kPlaces); ++i) {
    const SampleId sample = batch.samples.at(static_cast<std::size_t>(rows[i]));
    if (i == 0) {
      finding.where.front().sample = sample;
    } else {
      finding.where.push_back({.sample = sample, .note = "likewise"});
    }
    if (batch.records.empty()) continue;
    const StoredAt& stored = batch.records.at(static_cast<std::size_t>(rows[i]));
    if (stored.file.empty()) continue;
    finding.where.push_back(
        {.file = stored.file, .record = stored.record, .note = "where the sample is stored"});
  }
}

void add_context(const Inquiry& inquiry, Finding& finding) {
  const Sighting& sighting = inquiry.sighting;
  if (finding.where.empty()) finding.where.push_back(place_at(sighting.source, "noticed here"));
  const bool names_samples = std::ranges::any_of(
      finding.facts, [](const auto& fact) { return fact.first == "bad_samples"; });
  if (inquiry.samples && !names_samples) {
    const Batch& batch = inquiry.trace.batch(inquiry.samples->batch);
    add_samples(batch, inquiry.samples->rows, finding);
    if (batch.size > 1) {
      const std::vector<int>& rows = inquiry.samples->rows;
      finding.notes.push_back(
          {"sample", fmt::format("in a batch of {}, {}only {} {}", batch.size,
                                 inquiry.samples->is_certain ? "" : "probably ",
                                 name_samples(batch, rows), rows.size() > 1 ? "fail" : "fails")});
    }
  }
  Place& main = finding.where.front();
  if (!main.step && sighting.is_step_known) {
    main.step = sighting.step;
    main.epoch = sighting.epoch;
  }
  main.rank = sighting.rank;
  if (inquiry.origin && !has_note(finding, labels::kPath)) {
    finding.notes.insert(finding.notes.begin(),
                         {labels::kPath, describe_path(inquiry, *inquiry.origin)});
  }
  if (!sighting.error.empty()) finding.facts.emplace_back("error", headline(sighting.error));
  if (inquiry.has_rival_origins) {
    finding.notes.push_back({"also", "the step has another source of bad values besides this one"});
  }
  if (sighting.excuse) excuse(finding, *sighting.excuse);
}

}  // namespace whynan::rules
