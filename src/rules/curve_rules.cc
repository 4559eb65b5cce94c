#include "rules/rule_text.h"

namespace whynan::rules {

std::vector<RuleText> curve_rule_texts() {
  return {
      {"divergence/loss-explodes", "the logged loss, gradient norm or weight penalty blows up", R"(
A logged value grows well beyond its noise, and then the run fails or the loss
never comes back. Each update overshoots and makes the next one larger. The
report gives the step at which the growth began: checkpoints from then on are
damaged even if they are finite. A spike that passes is not reported.

To confirm it, resume from before that step with a tenth of the learning rate.
If a long calm ends with one huge leap, look at that step's batch as well.

Lower the learning rate or warm it up for longer, and clip the gradients. With
a regression loss, scale the targets.
)"},
      {"flaky/other-step-each-run", "equal runs fail at different steps", R"(
Several runs have the same losses, and so the same weights and order of data,
yet one passes the step at which another fails. Or they differ, but their errors
all name the same machine. Neither the data nor the learning rate explains that.

To confirm it, run the job on other hardware. If it still fails, look for
uninitialised memory (torch.empty), a race, or randomness that is not seeded.

Take the device that the errors name out of the job.
)"},
      {"gradient/before-the-loss", "the gradient norm fails while the loss is finite", R"(
The forward pass of that step was finite and calm, so the NaN or infinity arose
in the backward pass. The usual causes are a root or a norm at 0, and a branch
that `where` masks out. A gradient norm that is infinite now and then under
mixed precision is normal, and is not reported.

To confirm it, use `whynan run`, which names the op.

Add a small epsilon under the root, or make the masked branch finite.
)"},
      {"input/nan-from-start", "no finite loss was ever logged", R"(
The first record is NaN or infinite already. Nothing then points to the learning
rate: the data, the precision or the initial weights are more likely. A loss of
exactly 0 beside a NaN gradient norm means the same, since Hugging Face's
Trainer leaves non-finite losses out of its mean. The kind of this rule is only
the first suspect.

To confirm it, log every step, or use `whynan run`.

Check the data and the checkpoint with `whynan check`, and try float32.
)"},
      {"input/nan-in-evaluation", "the evaluation loss is not finite from its first value", R"(
Training is finite, so the weights are. What differs in evaluation is its data,
and the running statistics of normalisation layers. A mean over a batch without
any valid target is NaN too. The kind of this rule is only the first suspect.

To confirm it, evaluate on the training data: if that is finite, it is the data.

Check the evaluation data with `whynan check`.
)"},
      {"input/nan-without-history", "a run failed, and its log has too few losses to show why", R"(
The log says that a value was not finite, but has fewer than three losses before
it. A blow-up and a bad batch look the same then. The kind of this rule is only
the most common cause.

To learn more, give the config, the data and the checkpoints to `whynan check`
too, log the loss at every step, or use `whynan run`.
)"},
      {"input/same-step", "several runs fail at the same step", R"(
The runs are calm and then fail at one and the same step. If their losses or
learning rates differ, all that they share is the order of the data, and any
schedule that switches something on at that step.

To confirm it, change the seed of the shuffle: the failure should move.

Give the config and the data to `whynan check` too, which finds the records of
that step if the data is not shuffled.
)"},
      {"input/sudden-nan", "a calm loss turns NaN or infinite at once", R"(
Nothing that is logged grows before the failure. That points to one batch, or to
one op at the edge of its domain, and away from the learning rate. A log that
leaves out steps can hide a quick blow-up, and the report then says so. The kind
of this rule is only the first suspect.

To confirm it, run again with another learning rate and the same seed, and give
both logs to `whynan check`. Or use `whynan run`, which names the sample and op.
)"},
      {"label/one-loss-term", "one term of the loss fails while the others are calm", R"(
The terms share a network, so its weights and outputs were sound in that step.
The fault is in this term's targets or formula: a box without area, a depth of 0
under a log, or a mean over no valid element. The kind of this rule is only the
first suspect. A term that is NaN beside a finite total is not reported.

To confirm it, check the annotations with `whynan check`, or use `whynan run`.

Mend or drop the bad targets, and guard the term's logs and divisions.
)"},
      {"label/passing-nan", "the loss is not finite now and then, and comes back", R"(
Ruined weights never give a finite loss again, so single batches do this, and
their updates are skipped or harmless. Those batches are not learnt from. It is
a warning if it happens once. The kind of this rule is only the first suspect.

To confirm it, use `whynan run --on-nan skip`, which lists the samples.

Mend the targets, such as a CTC transcript that is longer than its input, or
guard the mean against a batch with nothing to average.
)"},
      {"norm/evaluation-turns-nan", "the evaluation loss turns NaN while training is finite", R"(
The evaluation data gave a finite loss before, so something in the model has
changed that training does not use. Most often that is a running mean or
variance of batch norm, or an average of the weights that overflows in float16.
It is a warning if it passes. The kind of this rule is only the first suspect.

To confirm it, give the checkpoint of that time to `whynan check`.

Resume from before it, and avoid batches of one sample under batch norm.
)"},
      {"overflow/loss-scale-collapse", "the loss scale sinks to its floor", R"(
A loss scaler halves its scale whenever a gradient is not finite. Some twenty
cuts at the start and one or two now and then are normal. A fall to 1 or below
means that no scale helps: a value in the model is too large for float16. If
the loss grows beforehand, the report gives `divergence/loss-explodes` instead.

To confirm it, resume in bfloat16 or float32, or use `whynan run`.

Train in bfloat16, or keep the layers that overflow in float32. A lower minimum
for the scale does not help.
)"},
      {"overflow/nan-from-start", "a float16 run never logs a finite loss", R"(
The first record is NaN or infinite already, and the log shows float16. Models
that were trained in bfloat16 often hold activations beyond 65504. The data and
the initial weights are the other suspects.

To confirm it, run a few steps in float32, or use `whynan run`.

Train in bfloat16 or float32.
)"},
      {"weights/nan-on-resume", "a resumed run never logs a finite loss", R"(
The log starts at a late step, and its first loss is NaN or infinite. The
checkpoint may have been saved after an earlier failure. The same picture comes
from a log of which only the end was given.

To confirm it, give the checkpoints to `whynan check`.

Resume from the last sound checkpoint, which that check names.
)"},
  };
}

}  // namespace whynan::rules
