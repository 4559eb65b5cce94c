#include "scan/reader.h"

namespace whynan::scan {

std::vector<Reader> checkpoint_readers() { return {}; }

}  // namespace whynan::scan
