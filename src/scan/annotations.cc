#include "scan/reader.h"

namespace whynan::scan {

std::vector<Reader> annotation_readers() { return {}; }

}  // namespace whynan::scan
