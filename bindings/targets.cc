#include "bindings.h"

namespace whynan::bindings {

void bind_targets(nb::module_& /*m*/) {}

}  // namespace whynan::bindings
