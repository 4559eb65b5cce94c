#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "evidence/sample.h"
#include "io/sink.h"
#include "repair/change.h"
#include "scan/input.h"
#include "scan/results.h"

namespace whynan::scan {

struct Repairing {
  // Decides what to do with a sample, and logs it. It drops each box that an untolerated `Flaw` is
  // about, but for `kDuplicateId`. A reader mends and logs by itself the flaws that have no box,
  // and duplicate ids.
  std::function<SampleEdit(Sample&)> plan;
  repair::ChangeLog log;
  std::optional<repair::Imputation> imputation{};
};

// Joins one format to its rules and its repair. All three functions run on any thread, and may
// throw `io::ReadError`.
struct Reader {
  std::string format;  // "TFRecord"
  std::string items;   // What `Results::items` counts: "records"
  // By content. `Input::expected` may be null here.
  std::function<bool(const Input&)> recognises;
  std::function<void(const Input&, Results&)> scan;
  // Writes a repaired copy, for a file with findings. The sink compresses and encodes as the
  // original was. Empty if there is no repair.
  std::function<void(const Input&, const Repairing&, io::Sink&)> repair{};
};

// The first reader that recognises a file gets it; they are asked in this order, after the configs.
std::vector<Reader> report_readers();
std::vector<Reader> checkpoint_readers();
std::vector<Reader> metric_readers();
std::vector<Reader> record_readers();
std::vector<Reader> image_readers();
std::vector<Reader> array_readers();
std::vector<Reader> annotation_readers();
std::vector<Reader> table_readers();
std::vector<Reader> log_readers();

}  // namespace whynan::scan
