#include "formats/npy.h"

#include <fmt/core.h>

#include <charconv>

#include "io/read_error.h"
#include "io/text.h"

namespace whynan::formats {
namespace {

using Kind = io::ReadError::Kind;

constexpr std::uint64_t kLongestHeader = 1 << 22;
constexpr int kDeepest = 32;

[[noreturn]] void fail(std::string_view why) {
  throw io::ReadError(Kind::kCorrupt, fmt::format("the .npy header is damaged: {}", why));
}

// A Python literal: a string or a word, or else the items of a tuple, a list or a dict.
struct Literal {
  std::string_view text{};
  std::vector<Literal> items{};
  bool is_group = false;
};

Literal parse_literal(std::string_view& rest, int depth) {
  const auto next = [&] {
    rest.remove_prefix(std::min(rest.find_first_not_of(" \t\r\n,:"), rest.size()));
    if (rest.empty() || depth > kDeepest) fail("a bracket is not closed");
    return rest.front();
  };
  const char first = next();
  Literal literal;
  std::size_t end = 1;
  if (first == '(' || first == '[' || first == '{') {
    literal.is_group = true;
    rest.remove_prefix(1);
    while (next() != ')' && next() != ']' && next() != '}') {
      literal.items.push_back(parse_literal(rest, depth + 1));
    }
  } else if (first == '\'' || first == '"') {
    while (end < rest.size() && rest[end] != first) end += rest[end] == '\\' ? 2 : 1;
    if (end >= rest.size()) fail("a string is not closed");
    literal.text = rest.substr(1, end++ - 1);
  } else if (rest.starts_with("u'")) {  // As Python 2 wrote it.
    rest.remove_prefix(1);
    return parse_literal(rest, depth + 1);
  } else {
    end = std::min(rest.find_first_of(" ,:)]}", 1), rest.size());
    literal.text = rest.substr(0, end);
  }
  rest.remove_prefix(end);
  return literal;
}

const Literal& entry(const Literal& dict, std::string_view key) {
  for (std::size_t at = 0; at + 1 < dict.items.size(); at += 2) {
    if (dict.items[at].text == key) return dict.items[at + 1];
  }
  fail(fmt::format("it has no '{}'", key));
}

Shape shape_of(const Literal& literal) {
  if (!literal.is_group) fail("a shape is no tuple");
  Shape shape;
  for (const Literal& item : literal.items) {
    std::from_chars(item.text.data(), item.text.data() + item.text.size(), shape.emplace_back(-1));
  }
  return shape;
}

ElementType element_in(const Literal& descr, int version) {
  if (!descr.is_group) return numpy_element(descr.text);
  ElementType record;
  for (const Literal& field : descr.items) {
    if (field.items.size() < 2) fail("a field has no type");
    const Literal& titled = field.items[0];
    const std::string_view name = titled.items.empty() ? titled.text : titled.items.back().text;
    // Before version 3, the header is in Latin-1.
    record.size =
        record.add(version < 3 ? io::from_code_page(name, "ISO-8859-1") : std::string(name),
                   element_in(field.items[1], version), record.size,
                   field.items.size() > 2 ? shape_of(field.items[2]) : Shape{});
  }
  return record;
}

}  // namespace

std::optional<ArrayName> npz_key(std::string_view member) {
  if (!member.ends_with(".npy") || member.starts_with("__MACOSX/")) return {};
  return ArrayName{std::string(member.substr(0, member.size() - 4))};
}

NpyHeader read_npy_header(io::Source& source, const ArrayName& name) {
  NpyHeader header;
  const auto take = [&](std::size_t size) {
    const std::string bytes = io::read_up_to(source, size);
    header.bytes += bytes;
    if (!kNpyMagic.starts_with(header.bytes.substr(0, kNpyMagic.size()))) {
      fail("it does not begin as one");
    }
    if (bytes.size() < size) {
      throw io::ReadError(Kind::kTruncated,
                          fmt::format("the .npy header ends after {} bytes", header.bytes.size()));
    }
    return bytes;
  };
  const int version = static_cast<unsigned char>(take(8)[6]);
  if (version < 1 || version > 3) {
    throw io::ReadError(Kind::kUnchecked, fmt::format("version {} of .npy is not read", version));
  }
  std::uint64_t length = 0;
  for (int at = 0; at < (version == 1 ? 2 : 4); ++at) {
    length |= std::uint64_t{static_cast<unsigned char>(take(1)[0])} << (8 * at);
  }
  if (length > kLongestHeader) fail(fmt::format("it claims to have {} bytes", length));
  const std::string text = take(length);
  std::string_view rest = text;
  const Literal dict = parse_literal(rest, 0);
  header.array = {.name = name,
                  .type = element_in(entry(dict, "descr"), version),
                  .shape = shape_of(entry(dict, "shape")),
                  .is_fortran = entry(dict, "fortran_order").text == "True"};
  bytes_in(header.array.shape, header.array.type.size);
  return header;
}

Shape visit_npy(const Reopen& open, const ArrayName& name, ArrayVisitor& visitor) {
  const io::SourcePtr source = open();
  ByteCursor cursor(*source);
  Shape first_shape;
  for (std::int64_t index = 0; index == 0 || cursor.peek() == 0x93; ++index) {
    const DenseArray array = read_npy_header(cursor, index == 0 ? name : name.item(index)).array;
    if (index == 0) first_shape = array.shape;
    if (array.type.has_objects) {
      visit_pickles(cursor, open, array.name, visitor);
      return first_shape;
    }
    // NumPy stores bfloat16, float8 and other foreign types as raw bytes.
    if (array.type.is_raw) {
      visitor.pass_over(array.name, "the file does not say what type its elements have");
    }
    visit_dense(cursor, array, visitor);
  }
  std::string rest(1 << 12, '\0');
  while (cursor.read(rest) == rest.size()) {
  }
  return first_shape;
}

}  // namespace whynan::formats
