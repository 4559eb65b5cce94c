#include "bindings.h"

namespace whynan::bindings {

void bind_capsule(nb::module_& /*m*/) {}

}  // namespace whynan::bindings
