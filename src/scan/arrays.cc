#include "scan/reader.h"

namespace whynan::scan {

std::vector<Reader> array_readers() { return {}; }

}  // namespace whynan::scan
