#include "scan/reader.h"

namespace whynan::scan {

std::vector<Reader> record_readers() { return {}; }

}  // namespace whynan::scan
