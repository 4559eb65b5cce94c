#pragma once

#include <string>
#include <vector>

namespace whynan {

// What a runtime or converter answered about one node.
enum class Support {
  kPresent,
  kMissing,  // It has no such op.
  kRefused,  // It has the op, but not with these types, attributes or shapes.
};

struct TargetNode {
  std::string name{};
  std::string op{};
  std::string domain{};  // Empty for the format's standard ops.
  std::vector<std::string> inputs{};
  std::vector<std::string> outputs{};
  bool is_heavy = false;  // A convolution or a matrix product: the work that a device is for.

  Support support = Support::kPresent;
  std::string reason{};                    // The target's own words.
  std::vector<std::string> input_types{};  // As NumPy names them.
};

// A model, as a deployment target sees it.
struct TargetSurvey {
  std::string file{};
  std::string target{};  // As on the command line: "tflite".
  std::string title{};   // As a sentence would have it, with its version.
  std::vector<std::string> inputs{};
  std::vector<std::string> outputs{};
  // Each after those that feed it. The nodes of a branch or loop come before the node that owns
  // them, which lists their results among its inputs.
  std::vector<TargetNode> nodes{};
  std::string rejection{};  // Why the target did not accept the model; empty if it did.
};

}  // namespace whynan
