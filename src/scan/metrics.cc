#include "scan/reader.h"

namespace whynan::scan {

std::vector<Reader> metric_readers() { return {}; }

}  // namespace whynan::scan
