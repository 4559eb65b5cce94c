#pragma once

#include "finding/report.h"
#include "scan/scan.h"

// What whynan itself stored: capsules and JSON reports.
namespace whynan::scan {

// Puts their findings first: what a watched run saw for itself goes before what is inferred from
// its remains. A report that merely lies in a folder has no say on the files that were read again.
void recall_findings(const Scan& scan, ReportData& report);

}  // namespace whynan::scan
