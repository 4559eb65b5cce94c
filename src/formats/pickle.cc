#include "formats/pickle.h"

#include <fmt/core.h>

#include <bit>
#include <charconv>
#include <unordered_map>

#include "io/read_error.h"

namespace whynan::formats {
namespace {

using Kind = PickleNode::Kind;
using Values = std::vector<PickleValue>;

// As in Python's pickletools.
// clang-format off
enum Opcode {
  kMark = '(', kStop = '.', kPop = '0', kPopMark = '1', kDup = '2', kInt = 'I', kLong = 'L',
  kBinInt = 'J', kBinInt1 = 'K', kBinInt2 = 'M', kNone = 'N', kBinFloat = 'G', kBinPersId = 'Q',
  kReduce = 'R', kBinString = 'T', kShortBinString = 'U', kBinUnicode = 'X', kBinBytes = 'B',
  kShortBinBytes = 'C', kAppend = 'a', kBuild = 'b', kGlobal = 'c', kDict = 'd', kEmptyDict = '}',
  kAppends = 'e', kBinGet = 'h', kLongBinGet = 'j', kList = 'l', kEmptyList = ']', kObj = 'o',
  kBinPut = 'q', kLongBinPut = 'r', kSetItem = 's', kTuple = 't', kEmptyTuple = ')',
  kSetItems = 'u', kProto = 0x80, kNewObj, kExt1, kExt2, kExt4, kTuple1, kTuple2, kTuple3,
  kNewTrue, kNewFalse, kLong1, kLong4, kShortBinUnicode, kBinUnicode8, kBinBytes8, kEmptySet,
  kAddItems, kFrozenSet, kNewObjEx, kStackGlobal, kMemoize, kFrame, kByteArray8, kNextBuffer,
  kReadOnlyBuffer,
};
// clang-format on

[[noreturn]] void decline(const std::string& why) {
  throw io::ReadError(io::ReadError::Kind::kUnchecked, why);
}

}  // namespace

class Unpickler::Machine {
 public:
  Machine(Unpickler& owner, ByteCursor& cursor) : owner_(owner), cursor_(cursor) {}

  PickleValue run() {
    while (true) {
      start_ = cursor_.offset();
      const auto opcode = static_cast<int>(cursor_.number(1));
      if (opcode == kStop) return pop();
      if (!push_constant(opcode) && !build(opcode) && !steer(opcode)) {
        fail(fmt::format("0x{:02x} is no instruction", opcode));
      }
    }
  }

 private:
  // clang-format off
  bool push_constant(int opcode) {
    switch (opcode) {
      case kNone: push({}); break;
      case kNewTrue: case kNewFalse: push(opcode == kNewTrue); break;
      case kBinInt1: push(static_cast<std::int64_t>(cursor_.number(1))); break;
      case kBinInt2: push(static_cast<std::int64_t>(cursor_.number(2))); break;
      case kBinInt: push_signed(4); break;
      case kLong1: push_signed(cursor_.number(1)); break;
      case kLong4: push_signed(cursor_.number(4)); break;
      case kInt: case kLong: push_decimal(); break;
      case kBinFloat: push(std::bit_cast<double>(__builtin_bswap64(cursor_.number(8)))); break;
      case kShortBinUnicode: push_string(Kind::kText, 1); break;
      case kBinUnicode: push_string(Kind::kText, 4); break;
      case kBinUnicode8: push_string(Kind::kText, 8); break;
      case kShortBinString: case kShortBinBytes: push_string(Kind::kBytes, 1); break;
      case kBinString: case kBinBytes: push_string(Kind::kBytes, 4); break;
      case kBinBytes8: case kByteArray8: push_string(Kind::kBytes, 8); break;
      case kGlobal: { const std::string module = line(); push_global(module, line()); break; }
      case kStackGlobal: { const Values v = pop(2); push_global(text_of(v[0]), text_of(v[1])); break; }
      case kExt1: case kExt2: case kExt4:
        push_global("copyreg", std::to_string(cursor_.number(1 << (opcode - kExt1)))); break;
      default: return false;
    }
    return true;
  }

  bool build(int opcode) {
    switch (opcode) {
      case kEmptyList: push_node({.kind = Kind::kList}); break;
      case kEmptyTuple: push_node({.kind = Kind::kTuple}); break;
      case kEmptyDict: push_node({.kind = Kind::kDict}); break;
      case kEmptySet: push_node({.kind = Kind::kSet}); break;
      case kList: push_node({.kind = Kind::kList, .items = pop_marked()}); break;
      case kTuple: push_node({.kind = Kind::kTuple, .items = pop_marked()}); break;
      case kFrozenSet: push_node({.kind = Kind::kSet, .items = pop_marked()}); break;
      case kDict: push_node({.kind = Kind::kDict, .entries = paired(pop_marked())}); break;
      case kTuple1: case kTuple2: case kTuple3:
        push_node({.kind = Kind::kTuple, .items = pop(opcode - kTuple1 + 1)}); break;
      case kAppend: extend(&PickleNode::items, pop(1)); break;
      case kAppends: case kAddItems: extend(&PickleNode::items, pop_marked()); break;
      case kSetItem: extend(&PickleNode::entries, pop(2)); break;
      case kSetItems: extend(&PickleNode::entries, paired(pop_marked())); break;
      case kReduce: case kNewObj: push_call(pop(2)); break;
      case kNewObjEx: push_call(pop(3)); break;
      case kObj: push_old_instance(pop_marked()); break;
      case kBuild: { const PickleValue state = pop(); top_node().state = state; break; }
      case kBinPersId: push_node({.kind = Kind::kPersistent, .arguments = pop()}); break;
      default: return false;
    }
    return true;
  }

  bool steer(int opcode) {
    switch (opcode) {
      case kProto: if (cursor_.number(1) > 5) decline("the pickle's protocol is newer than 5"); break;
      case kFrame: cursor_.number(8); break;
      case kMark: spend(sizeof(std::size_t)); marks_.push_back(stack_.size()); break;
      case kPop: if (stack_.size() > floor()) pop(); else pop_marked(); break;
      case kPopMark: pop_marked(); break;
      case kDup: push(top()); break;
      case kBinPut: remember(cursor_.number(1)); break;
      case kLongBinPut: remember(cursor_.number(4)); break;
      case kMemoize: remember(memo_.size()); break;
      case kBinGet: recall(cursor_.number(1)); break;
      case kLongBinGet: recall(cursor_.number(4)); break;
      case kNextBuffer: decline("the pickle's buffers were saved outside it");
      case kReadOnlyBuffer: break;
      default: return false;
    }
    return true;
  }
  // clang-format on

  [[noreturn]] void fail(std::string_view why) const {
    throw io::ReadError(io::ReadError::Kind::kCorrupt,
                        fmt::format("the pickle is damaged at byte {}: {}", start_, why));
  }

  void spend(std::uint64_t bytes) {
    if (bytes > owner_.memory_) {
      decline("the pickle holds too many Python objects; save its numbers as arrays");
    }
    owner_.memory_ -= bytes;
  }

  std::size_t floor() const { return marks_.empty() ? 0 : marks_.back(); }

  void push(PickleValue value) {
    spend(2 * sizeof value);  // A vector may be half empty.
    stack_.push_back(value);
  }

  PickleValue top() const {
    if (stack_.size() == floor()) fail("an instruction lacks its operand");
    return stack_.back();
  }

  PickleNode& top_node() const {
    const PickleValue value = top();
    if (!node_of(value)) fail("a number is used as an object");
    return *std::get<PickleNode*>(value);
  }

  PickleValue pop() {
    const PickleValue value = top();
    stack_.pop_back();
    return value;
  }

  Values pop(std::size_t count) {
    if (stack_.size() - floor() < count) fail("an instruction lacks its operands");
    Values values(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return values;
  }

  Values pop_marked() {
    if (marks_.empty()) fail("a sequence ends that never began");
    Values values = pop(stack_.size() - floor());
    marks_.pop_back();
    return values;
  }

  Values paired(Values values) const {
    if (values.size() % 2 != 0) fail("a key has no value");
    return values;
  }

  void extend(Values PickleNode::* member, const Values& more) {
    Values& values = top_node().*member;
    values.insert(values.end(), more.begin(), more.end());
  }

  void push_node(PickleNode node) {
    spend(sizeof node + node.text.size());
    push(&owner_.nodes_.emplace_back(std::move(node)));
  }

  void push_signed(std::uint64_t bytes) {
    if (bytes > 8) {
      cursor_.skip(bytes);
      return push({});
    }
    const auto spare = static_cast<int>(64 - 8 * bytes) % 64;
    push(static_cast<std::int64_t>(cursor_.number(static_cast<int>(bytes)) << spare) >> spare);
  }

  void push_decimal() {
    const std::string digits = line();
    std::int64_t value = 0;
    const auto result = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    push(result.ec == std::errc{} ? PickleValue(value) : PickleValue());
  }

  void push_string(Kind kind, int length_bytes) {
    PickleNode node{.kind = kind, .size = cursor_.number(length_bytes)};
    node.offset = cursor_.offset();
    if (node.size <= PickleNode::kLongestKept) {
      node.text = cursor_.take(node.size);
    } else {
      cursor_.skip(node.size);
    }
    push_node(std::move(node));
  }

  void push_global(std::string_view module, std::string_view name) {
    // Such a file has raw arrays between its instructions.
    if (module.ends_with("joblib.numpy_pickle")) decline("arrays saved by joblib are not read");
    push_node({.kind = Kind::kGlobal, .text = fmt::format("{}.{}", module, name)});
  }

  void push_call(const Values& operands) {
    const PickleNode* callable = node_of(operands[0], Kind::kGlobal);
    push_node(
        {.kind = Kind::kCall, .text = callable ? callable->text : "", .arguments = operands[1]});
  }

  void push_old_instance(const Values& operands) {
    if (operands.empty()) fail("an object has no class");
    push_node({.kind = Kind::kTuple, .items = {operands.begin() + 1, operands.end()}});
    push_call({operands[0], pop()});
  }

  std::string line() {
    std::string text;
    for (char next = 0; (next = static_cast<char>(cursor_.number(1))) != '\n'; text += next) {
      if (text.size() > 4096) fail("a name does not end");
    }
    return text;
  }

  void remember(std::uint64_t key) {
    spend(3 * sizeof(PickleValue));
    memo_[key] = top();
  }

  void recall(std::uint64_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) fail("it refers to an object that it has not stored");
    push(found->second);
  }

  Unpickler& owner_;
  ByteCursor& cursor_;
  std::uint64_t start_ = 0;
  Values stack_;
  std::vector<std::size_t> marks_;
  std::unordered_map<std::uint64_t, PickleValue> memo_;
};

PickleValue Unpickler::read(ByteCursor& cursor) { return Machine(*this, cursor).run(); }

const PickleNode* node_of(const PickleValue& value) {
  const auto* node = std::get_if<PickleNode*>(&value);
  return node ? *node : nullptr;
}

const PickleNode* node_of(const PickleValue& value, Kind kind) {
  const PickleNode* node = node_of(value);
  return node && node->kind == kind ? node : nullptr;
}

PickleValue item_of(const PickleValue& sequence, std::size_t index) {
  const PickleNode* node = node_of(sequence);
  return node && index < node->items.size() ? node->items[index] : PickleValue();
}

std::string_view text_of(const PickleValue& value) {
  const PickleNode* node = node_of(value);
  return node && node->kind != Kind::kCall ? node->text : std::string_view();
}

std::optional<std::int64_t> integer_of(const PickleValue& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? 1 : 0;
  if (const auto* integer = std::get_if<std::int64_t>(&value)) return *integer;
  return {};
}

bool is_pickle(std::string_view head) {
  // What can come first, once the protocol is given.
  constexpr std::string_view kOpeners = "\x95(]})cXUTBCGJKMN\x88\x89\x8a\x8c\x8f";
  return head.size() >= 3 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5 &&
         kOpeners.find(head[2]) != std::string_view::npos;
}

}  // namespace whynan::formats
