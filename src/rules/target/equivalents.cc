#include "rules/target/equivalents.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <string>

namespace whynan::rules {
namespace {

struct Equivalent {
  std::string_view part;  // Of the op's name, in lower case and without underscores.
  std::string_view advice;
};

// For the private ops of exporters and toolboxes. The first that fits wins.
constexpr auto kForCustomOps = std::to_array<Equivalent>({
    {"gridsample",
     "export with opset 16 or later, which has the standard `GridSample` (20 for volumes)"},
    {"deformconv", "export with opset 19 or later, as the standard `DeformConv`"},
    {"roialignrotated", "sample the rotated boxes with `GridSample`"},
    {"roialign", "export it as the standard `RoiAlign` (`torchvision.ops.roi_align` does)"},
    {"nmsrotated", "no standard op suppresses rotated boxes: do that in the application"},
    {"nms", "export it as the standard `NonMaxSuppression` (`torchvision.ops.nms` does)"},
    {"nonmaxsuppression", "export it as the standard `NonMaxSuppression`"},
    {"deformableatt", "export the layer's plain PyTorch version, which uses `GridSample`"},
    {"multiscaledeform", "export the layer's plain PyTorch version, which uses `GridSample`"},
    {"layernorm", "export with opset 17 or later, which has `LayerNormalization`"},
    {"groupnorm", "export with opset 21 or later, which has `GroupNormalization`"},
    {"instancenorm", "export it as the standard `InstanceNormalization`"},
    {"gelu", "export with opset 20 or later, which has `Gelu`, or write it with `Erf`"},
    {"mish", "write it as `x * tanh(softplus(x))`"},
    {"silu", "write it as `x * sigmoid(x)`"},
    {"swish", "write it as `x * sigmoid(x)`"},
    {"fft", "export with opset 17 or later, which has `DFT`"},
    {"aten", "export again without the ATen fallback, so that the exporter names what it lacks"},
    {"pythonop", "give the `autograd.Function` a `symbolic`, or write it with torch's own ops"},
});

constexpr std::string_view kDecodeOutside = "decode the data in the application, and feed an array";
constexpr std::string_view kStaticLoop =
    "give the loop a fixed batch size and length, or unroll it (`unroll=True` for a Keras RNN)";

constexpr auto kForStandardOps = std::to_array<Equivalent>({
    {"pyfunc", "no target runs Python: write the function with TensorFlow's own ops"},
    {"combinednonmaxsuppression", "use `tf.image.non_max_suppression` for each class"},
    {"cropandresize", "for boxes of a fixed size, use `tf.slice` and `tf.image.resize`"},
    {"extractimagepatches", "use a convolution whose kernel is an identity matrix"},
    {"imageprojectivetransform", "leave the augmentation layers out of the exported model"},
    {"resizebicubic", "resize with `method=\"bilinear\"`, which changes the results a little"},
    {"resizearea", "use `tf.nn.avg_pool` for a whole factor, or `method=\"bilinear\"`"},
    {"scaleandtranslate", "resize with `method=\"bilinear\"` and `antialias=False`"},
    {"tensorlist", kStaticLoop},
    {"tensorarray", kStaticLoop},
    {"decode", kDecodeOutside},
    {"parseexample", kDecodeOutside},
    {"readfile", kDecodeOutside},
    {"string", "turn text into ids in the application, and feed the ids"},
    {"lookuptable", "turn keys into ids in the application, and feed the ids"},
    {"erfc", "write it as `1 - erf(x)`; for GELU, use `approximate=True`"},
    {"softsign", "write it as `x / (1 + abs(x))`"},
    {"roll", "write it as two slices and a `concat`"},
    {"matrixinverse", "if the matrix is known before the run, invert it there and feed it"},
});

std::string simplified(std::string_view op) {
  std::string name;
  for (const unsigned char letter : op) {
    if (letter != '_') name += static_cast<char>(std::tolower(letter));
  }
  return name;
}

}  // namespace

std::string_view equivalent_of(const TargetNode& node) {
  const std::string name = simplified(node.op);
  const auto look_up = [&](const auto& table) {
    const auto found = std::ranges::find_if(
        table, [&](const Equivalent& entry) { return name.find(entry.part) != std::string::npos; });
    return found == table.end() ? std::string_view() : found->advice;
  };
  const bool is_custom = !node.domain.empty() || name == "aten";
  return is_custom ? look_up(kForCustomOps) : look_up(kForStandardOps);
}

}  // namespace whynan::rules
