#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "formats/byte_cursor.h"

// Pickles as inert data: a global is only a name, and a call only records its arguments.
namespace whynan::formats {

struct PickleNode;

// None, and an integer beyond 64 bits, are the empty alternative.
using PickleValue = std::variant<std::monostate, bool, std::int64_t, double, PickleNode*>;

struct PickleNode {
  enum class Kind { kText, kBytes, kList, kTuple, kSet, kDict, kGlobal, kCall, kPersistent };
  static constexpr std::size_t kLongestKept = 256;

  Kind kind = Kind::kText;
  // "module.name" for a global, and for a call of one. Text and bytes only if they are short.
  std::string text{};
  // Where the cursor found text and bytes.
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  std::vector<PickleValue> items{};    // Also what was appended to an object.
  std::vector<PickleValue> entries{};  // Keys and values in turn, of a dict or an object.
  PickleValue arguments{};             // A call's tuple, or a persistent id.
  PickleValue state{};
};

// These give null, or nothing, for a value of another sort.
const PickleNode* node_of(const PickleValue& value);
const PickleNode* node_of(const PickleValue& value, PickleNode::Kind kind);
PickleValue item_of(const PickleValue& sequence, std::size_t index);
std::string_view text_of(const PickleValue& value);
std::optional<std::int64_t> integer_of(const PickleValue& value);

// Protocols 2 to 5, which begin with their number.
bool is_pickle(std::string_view head);

// Owns the nodes of the pickles that it has read, which may share nodes and form cycles.
class Unpickler {
 public:
  static constexpr std::uint64_t kMemory = 1 << 30;

  explicit Unpickler(std::uint64_t memory = kMemory) : memory_(memory) {}
  // Reads one pickle. Throws `io::ReadError`; `kUnchecked` once the nodes outgrow the memory.
  PickleValue read(ByteCursor& cursor);
  const std::deque<PickleNode>& nodes() const { return nodes_; }

 private:
  class Machine;

  std::deque<PickleNode> nodes_;
  std::uint64_t memory_;
};

}  // namespace whynan::formats
