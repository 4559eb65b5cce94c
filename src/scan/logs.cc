#include "scan/reader.h"

namespace whynan::scan {

std::vector<Reader> log_readers() { return {}; }

}  // namespace whynan::scan
