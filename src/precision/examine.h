#pragma once

#include "finding/report.h"
#include "precision/job.h"
#include "precision/subject.h"

namespace whynan::precision {

// Emulates the model on every batch, names each cause of wrong outputs, and repairs it if asked.
ReportData examine(Subject& subject, const Job& job);

// Judges what a device computed. It emulates too if the outputs are wrong and no kernel is.
ReportData examine(Subject& subject, const Job& job, const DeviceRun& device, bool always_emulate);

}  // namespace whynan::precision
