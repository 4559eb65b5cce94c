#include "capsule/file.h"
#include "scan/reader.h"

namespace whynan::scan {
namespace {

bool recognises(const Input& input) {
  return input.compression == io::Compression::kNone && capsule::is_capsule(input.head);
}

// Its tensors hold the failure on purpose, so only its report counts.
void show_report(const Input& input, Results& results) {
  ReportData report = capsule::read(input.path).report;
  results.recalled = std::move(report.findings);
  results.skipped = std::move(report.skipped);
}

}  // namespace

std::vector<Reader> capsule_readers() { return {{"capsule", "", recognises, show_report}}; }

}  // namespace whynan::scan
