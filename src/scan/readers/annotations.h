#pragma once

#include "formats/annotations/file.h"
#include "scan/input.h"

namespace whynan::scan {

// `input` must outlive the result.
formats::annotations::File annotation_file(const Input& input);

}  // namespace whynan::scan
