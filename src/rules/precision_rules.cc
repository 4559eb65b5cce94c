#include "rules/rule_text.h"

namespace whynan::rules {

std::vector<RuleText> precision_rule_texts() {
  return {
      {"overflow/constant-out-of-range", "a constant of the model is too large for 16 bits", R"(
float16 ends at 65504, so the -1e9 of an attention mask becomes -inf. Even
bfloat16 cannot hold the lowest float32. That is harmless while the constant is
only selected, but 0 * -inf is NaN, and so is the softmax of a row that is
masked throughout.

whynan reports it only when the outputs are wrong with the constant rounded, and
right with the nodes around it in float32.

Mask with -1e4, or keep those nodes in float32: `--fix` writes that model.
)"},
      {"overflow/input-out-of-range", "an input of the model is too large for 16 bits", R"(
Prices, times and raw counts pass 65504, where float16 ends. They are infinite
before the model's own scaling can bring them down.

To confirm it, print the largest magnitude of that input.

Scale it before it enters the model, or keep the first nodes in float32.
)"},
      {"overflow/hidden-sum", "a sum inside one op passes the range of float16", R"(
A mean, a pooling or a normalisation adds up many values, or their squares, and
divides afterwards. Its input and its result both fit float16, but the sum does
not. Most kernels add in float32, and whynan emulates that; some do not. So this
is a warning, unless the tensors of `--actual` show that it happened.

To confirm it, dump the result of that node on the device.

Keep the node in float32, scale its input down, or pool in two smaller steps.
)"},
      {"rounding/accumulated-error", "many small rounding errors add up to a large one", R"(
No value is out of range, and no single op blows the error up, yet the outputs
are further from float32 than 2% of their largest value (5% in bfloat16). Deep
models and long recurrences do this.

To judge it, measure the accuracy on your task, which may not suffer.

If it does, keep more of the model in float32, or prefer float16 to bfloat16,
which has three bits fewer.
)"},
      {"norm/training-mode", "a stored model normalises with the statistics of each batch", R"(
The model was exported in training mode. Each result then depends on the other
samples of its batch, and a batch of one loses its signal. Many devices ignore
the mode and use the running statistics, so they disagree with the framework.

To confirm it, run one sample alone and in a batch, and compare.

Export after model.eval(), or with training=False.
)"},
      {"config/training-mode", "a stored model still drops values at random", R"(
The model was exported in training mode, so its dropout is active. The same
input gives another output each time, and no two runtimes agree.

To confirm it, run the model twice on one input.

Export after model.eval(), or with training=False.
)"},
      {"weights/dead-layer", "a layer gives nothing but zeros on every input", R"(
Its input is alive and its result is all zeros, in float32 too. A ReLU after
large negative biases does this, as do weights that were never loaded and inputs
on the wrong scale. A branch that starts at zero on purpose looks the same.

To confirm it, give more inputs, and real ones.

Check the preprocessing and the weights. If training killed the layer, train
again with a lower rate.
)"},
      {"mismatch/wrong-kernel", "a device computes a node wrongly", R"(
whynan ran the node on the inputs that the device itself gave it, exactly and
with 16-bit rounding, and the device's result is far from both. Later tensors
differ too, but only because they inherit the error. Unusual settings are the
usual reason: a channel multiplier, uneven padding, large integers.

To confirm it, run a model of that one node on the device. If the outputs are
right all the same, the dump may hold the tensor after a fused activation.

Write the node with other ops or run it elsewhere, and tell the vendor.
)"},
      {"mismatch/output-differs", "a device's outputs are wrong, and no node is to blame", R"(
Each tensor that the device shows is right on its own inputs, and emulated
rounding does not give the error either. The device may have had other inputs,
or it fuses nodes wrongly when their results are not asked for.

Check the order of the channels and the scaling of the inputs. Then turn the
runtime's optimisations off, or dump more tensors.
)"},
  };
}

}  // namespace whynan::rules
