#include "scan/reader.h"

namespace whynan::scan {

std::vector<Reader> table_readers() { return {}; }

}  // namespace whynan::scan
