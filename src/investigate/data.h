#pragma once

#include "evidence/history.h"
#include "investigate/bench.h"
#include "rules/step/inquiry.h"

namespace whynan {

// Fills in `inquiry.absurd_data` when a finite outlier is behind the failure.
void look_for_absurd_data(Bench& bench, const History& history, rules::Inquiry& inquiry);

// Fills in `inquiry.reloading` when the fault lies in a batch that can be fetched again.
void reload_suspect_batch(Bench& bench, rules::Inquiry& inquiry);

// Fills in `inquiry.samples` when a batch is padded to more positions than a table has.
void look_for_long_samples(Bench& bench, rules::Inquiry& inquiry);

}  // namespace whynan
