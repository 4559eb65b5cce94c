#include "scan/reader.h"

namespace whynan::scan {

std::vector<Reader> image_readers() { return {}; }

}  // namespace whynan::scan
