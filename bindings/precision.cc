#include "bindings.h"

namespace whynan::bindings {

void bind_precision(nb::module_& /*m*/) {}

}  // namespace whynan::bindings
