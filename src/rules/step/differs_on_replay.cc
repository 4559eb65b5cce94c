#include "rules/step/differs_on_replay.h"

#include <fmt/core.h>

#include "rules/catalog.h"

namespace whynan::rules {

Finding differs_on_replay(const std::string& op, const std::string& place) {
  return {
      .rule = &kDiffersOnReplay,
      .role = Role::kWarning,
      .confidence = Confidence::kProven,
      .message = fmt::format("`{}` is finite here, from the inputs that made it fail", op),
      .where = {{.op = op, .note = place}},
      .fixes = {{"replay it on the machine that failed, and then with that machine's versions"}}};
}

const Rule kDiffersOnReplay{
    .id = "flaky/differs-on-replay",
    .summary = "a saved failure does not happen on this machine",
    .lies_in = LiesIn::kMachine,
    .explanation = R"(
The op at which the saved failure began gave a finite result here, from the very
same inputs. So the failure depends on the device, the driver or the version of
a library, or on a value that lies right at the edge of what its type can hold.

A replay runs on the CPU. The report lists both environments; `whynan check`
shows the diagnosis that was saved.

Replay the capsule on the machine that failed, and with its versions. If it is
finite there too, suspect the accelerator's kernel or the hardware.
)",
};

}  // namespace whynan::rules
