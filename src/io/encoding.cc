#include <algorithm>
#include <array>
#include <utility>

#include "io/text.h"

namespace whynan::io {
namespace {

using namespace std::string_view_literals;

constexpr char32_t kReplacement = 0xfffd;
constexpr std::size_t kBuffer = std::size_t{64} << 10;

std::string_view mark_of(Encoding encoding) {
  if (!encoding.has_mark) return {};
  if (encoding.unit == 1) return "\xef\xbb\xbf";
  if (encoding.unit == 2) return encoding.is_big_endian ? "\xfe\xff" : "\xff\xfe";
  return encoding.is_big_endian ? "\0\0\xfe\xff"sv : "\xff\xfe\0\0"sv;
}

void append_utf8(char32_t code, std::string& text) {
  const int extra = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  constexpr std::array<char32_t, 4> kLead{0, 0xc0, 0xe0, 0xf0};
  text += static_cast<char>(kLead.at(extra) | code >> (6 * extra));
  for (int i = extra - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> (6 * i) & 0x3f));
}

std::size_t utf8_length(char lead) {
  const auto byte = static_cast<unsigned char>(lead);
  return byte < 0xc2 ? 1 : byte < 0xe0 ? 2 : byte < 0xf0 ? 3 : byte < 0xf5 ? 4 : 1;
}

// The character at the start of `text`, if that is valid UTF-8.
std::optional<char32_t> first_character(std::string_view text) {
  const std::size_t length = utf8_length(text[0]);
  const auto lead = static_cast<unsigned char>(text[0]);
  if (length == 1) return lead < 0x80 ? std::optional<char32_t>(lead) : std::nullopt;
  if (text.size() < length) return {};
  char32_t code = lead & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return {};
    code = code << 6 | (next & 0x3f);
  }
  return code;
}

// Converts the whole characters at the start of `wide`, and returns the bytes that they took.
std::size_t narrow(std::string_view wide, Encoding encoding, std::string& text) {
  const auto unit = static_cast<std::size_t>(encoding.unit);
  const auto unit_at = [&](std::size_t offset) {
    char32_t code = 0;
    for (std::size_t i = 0; i < unit; ++i) {
      const char byte = wide[offset + (encoding.is_big_endian ? i : unit - 1 - i)];
      code = code << 8 | static_cast<unsigned char>(byte);
    }
    return code;
  };
  std::size_t offset = 0;
  for (; offset + unit <= wide.size(); offset += unit) {
    char32_t code = unit_at(offset);
    if (unit == 2 && code >> 10 == 0xd800 >> 10) {
      if (offset + 2 * unit > wide.size()) break;
      if (const char32_t low = unit_at(offset + unit); low >> 10 == 0xdc00 >> 10) {
        code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
        offset += unit;
      }
    }
    append_utf8(code > 0x10ffff || code >> 11 == 0xd800 >> 11 ? kReplacement : code, text);
  }
  return offset;
}

class Decoder : public Source {
 public:
  Decoder(SourcePtr source, Encoding encoding) : source_(std::move(source)), encoding_(encoding) {}

  std::size_t read(std::span<char> buffer) override {
    while (text_.size() - start_ < buffer.size()) {
      const std::string more = read_up_to(*source_, kBuffer);
      if (more.empty()) break;
      text_.erase(0, std::exchange(start_, 0));
      wide_ += more;
      wide_.erase(0, narrow(wide_, encoding_, text_));
    }
    const std::size_t count = text_.copy(buffer.data(), buffer.size(), start_);
    start_ += count;
    return count;
  }

 private:
  SourcePtr source_;
  Encoding encoding_;
  std::string wide_, text_;
  std::size_t start_ = 0;
};

class Encoder : public Sink {
 public:
  Encoder(Sink& sink, Encoding encoding) : sink_(sink), encoding_(encoding) {
    sink.write(mark_of(encoding));
  }

  void write(std::string_view bytes) override {
    if (encoding_.unit == 1) return sink_.write(bytes);
    pending_ += bytes;
    std::string_view rest = pending_;
    std::string wide;
    while (!rest.empty() && utf8_length(rest[0]) <= rest.size()) {
      const auto character = first_character(rest);
      rest.remove_prefix(character ? utf8_length(rest[0]) : 1);
      const char32_t code = character.value_or(kReplacement);
      if (encoding_.unit == 2 && code > 0xffff) {
        append_unit(0xd800 + ((code - 0x10000) >> 10), wide);
        append_unit(0xdc00 + (code & 0x3ff), wide);
      } else {
        append_unit(code, wide);
      }
    }
    pending_.erase(0, pending_.size() - rest.size());
    sink_.write(wide);
  }

  void finish() override {}

 private:
  void append_unit(char32_t code, std::string& wide) const {
    for (int i = 0; i < encoding_.unit; ++i) {
      wide += static_cast<char>(code >> 8 * (encoding_.is_big_endian ? encoding_.unit - 1 - i : i));
    }
  }

  Sink& sink_;
  Encoding encoding_;
  std::string pending_;
};

bool looks_like_text(std::string_view text) {
  const auto controls = std::ranges::count_if(text, [](char byte) {
    return static_cast<unsigned char>(byte) < ' ' &&
           "\t\n\r\f\b\x1b\x1a"sv.find(byte) == std::string_view::npos;
  });
  return static_cast<std::size_t>(controls) * 200 <= text.size();
}

}  // namespace

std::optional<Encoding> encoding_of(std::string_view head) {
  head = head.substr(0, 4096);
  for (const Encoding marked :
       {Encoding{4, false, true}, Encoding{4, true, true}, Encoding{2, false, true},
        Encoding{2, true, true}, Encoding{1, false, true}}) {
    if (head.starts_with(mark_of(marked)) && looks_like_text(decode_head(head, marked))) {
      return marked;
    }
  }
  if (looks_like_text(head)) return Encoding{};
  // UTF-16 without a mark is told by its ASCII, in which every second byte is 0.
  for (const Encoding unmarked : {Encoding{2, false, false}, Encoding{2, true, false}}) {
    const std::string text = decode_head(head, unmarked);
    if (text.size() > 2 && text.size() * 10 <= head.size() * 6 && looks_like_text(text)) {
      return unmarked;
    }
  }
  return {};
}

SourcePtr decoded(SourcePtr source, Encoding encoding) {
  read_up_to(*source, mark_of(encoding).size());
  return encoding.unit == 1 ? std::move(source)
                            : std::make_unique<Decoder>(std::move(source), encoding);
}

std::string decode_head(std::string_view head, Encoding encoding) {
  head.remove_prefix(std::min(head.size(), mark_of(encoding).size()));
  if (encoding.unit == 1) return std::string(head);
  std::string text;
  narrow(head, encoding, text);
  return text;
}

SinkPtr encoded(Sink& sink, Encoding encoding) { return std::make_unique<Encoder>(sink, encoding); }

std::string as_utf8(std::string_view text) {
  std::string_view rest = text;
  while (!rest.empty() && first_character(rest)) rest.remove_prefix(utf8_length(rest[0]));
  if (rest.empty()) return std::string(text);

  // Windows-1252 is Latin-1 but for these 32.
  constexpr std::u16string_view kFrom0x80 =
      u"€\u0081‚ƒ„…†‡ˆ‰Š‹Œ\u008dŽ\u008f\u0090‘’“”•–—˜™š›œ\u009džŸ";
  std::string converted;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    append_utf8(byte >= 0x80 && byte < 0xa0 ? kFrom0x80[byte - 0x80] : byte, converted);
  }
  return converted;
}

}  // namespace whynan::io
