#include "scan/reader.h"

namespace whynan::scan {

std::vector<Reader> capsule_readers() { return {}; }

}  // namespace whynan::scan
