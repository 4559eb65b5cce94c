#include "formats/checkpoints/tf_graph.h"

#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "formats/checkpoints/proto_fields.h"

namespace whynan::formats {
namespace {

using Names = std::vector<std::string>;

constexpr std::uint64_t kGraph = 2, kCollection = 4, kNode = 1, kName = 1, kOp = 2, kInput = 3;

template <typename Visit>
void for_each_tagged(ProtoFile& proto, const ProtoField& message, std::uint64_t tag, Visit visit) {
  proto.for_each(message, [&](const ProtoField& field) {
    if (field.is_message(tag)) visit(field);
  });
}

Names texts_in(ProtoFile& proto, const ProtoField& message, std::uint64_t tag) {
  Names texts;
  for_each_tagged(proto, message, tag,
                  [&](const auto& text) { texts.push_back(proto.text(text)); });
  return texts;
}

template <typename Visit>
void for_each_node(ProtoFile& proto, const ProtoField& meta_graph, Visit visit) {
  for_each_tagged(proto, meta_graph, kGraph,
                  [&](const ProtoField& graph) { for_each_tagged(proto, graph, kNode, visit); });
}

// "^a/b" and "a/b:1" both mean the node "a/b".
std::string node_of(const std::string& input) {
  const std::size_t start = input.starts_with('^') ? 1 : 0;
  return input.substr(start, input.rfind(':') - start);
}

Names collection(ProtoFile& proto, const std::string& key) {
  Names members;
  for_each_tagged(proto, proto.root(), kCollection, [&](const ProtoField& entry) {
    if (texts_in(proto, entry, 1) != Names{key}) return;
    for_each_tagged(proto, entry, 2, [&](const ProtoField& value) {
      for_each_tagged(proto, value, 1,
                      [&](const auto& list) { members = texts_in(proto, list, 1); });
    });
  });
  return members;
}

}  // namespace

UpdateOps read_update_ops(const io::PlainFile& meta) {
  ProtoFile proto(meta);
  const Names updates = collection(proto, "update_ops");
  Names pending = collection(proto, "train_op");
  UpdateOps result{.count = std::ssize(updates)};
  if (updates.empty() || pending.empty()) return result;

  std::unordered_map<std::string, Names> unreached;
  for_each_node(proto, proto.root(), [&](const ProtoField& node) {
    for (const std::string& name : texts_in(proto, node, kName)) {
      unreached[name] = texts_in(proto, node, kInput);
    }
  });
  while (!pending.empty()) {
    const auto node = unreached.extract(node_of(pending.back()));
    pending.pop_back();
    if (node) pending.insert(pending.end(), node.mapped().begin(), node.mapped().end());
  }
  result.run_by_train_op = std::ranges::count_if(
      updates, [&](const std::string& update) { return !unreached.contains(node_of(update)); });
  return result;
}

bool starts_as_saved_model(std::string_view head) { return head.starts_with("\x08\x01\x12"); }

bool saved_model_has_variables(const io::PlainFile& file) {
  ProtoFile proto(file);
  bool has_variables = false;
  for_each_tagged(proto, proto.root(), 2, [&](const ProtoField& meta_graph) {
    for_each_node(proto, meta_graph, [&](const ProtoField& node) {
      for (const std::string& op : texts_in(proto, node, kOp)) {
        has_variables = has_variables || op == "VarHandleOp" || op == "VariableV2";
      }
    });
  });
  return has_variables;
}

}  // namespace whynan::formats
