#include "bindings.h"

namespace whynan::bindings {

void bind_long_runs(nb::module_& /*m*/) {}

}  // namespace whynan::bindings
