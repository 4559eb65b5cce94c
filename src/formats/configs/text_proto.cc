#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>

#include "base/text.h"
#include "formats/configs/config.h"
#include "io/read_error.h"

namespace whynan::formats {
namespace {

using Kind = io::ReadError::Kind;

bool is_word_part(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) || c == '_' || c == '.' || c == '+' ||
         c == '-';
}

std::optional<double> number_of(std::string_view word) {
  if (const auto number = parse_number(word)) return number;
  if (word.starts_with("0x") || word.starts_with("0X")) {
    std::uint64_t value = 0;
    const auto [end, error] = std::from_chars(word.data() + 2, word.end(), value, 16);
    if (error == std::errc() && end == word.end()) return static_cast<double>(value);
  }
  if (!word.ends_with('f') && !word.ends_with('F')) return {};
  return parse_number(word.substr(0, word.size() - 1));
}

class Parser {
 public:
  explicit Parser(Settings& settings) : settings_(settings), text_(settings.text()) {}

  void read_fields(Setting& block, char closer, int depth) {
    if (depth > Settings::kMaxDepth) fail(Kind::kUnchecked, "blocks are nested too deeply");
    while (skip_blanks()) {
      if (closer && take(closer)) return;
      read_field(block, depth);
      if (!take(',')) take(';');
    }
    if (!closer) return;
    at_ = block.start;
    fail(Kind::kCorrupt, fmt::format("the block `{}` is never closed", block.key));
  }

 private:
  [[noreturn]] void fail(Kind kind, const std::string& message) const {
    throw io::ReadError(kind, message, settings_.line_at(at_));
  }

  [[noreturn]] void expected(const std::string& what) const {
    const std::string_view rest = text_.substr(at_, 24);
    const std::string found =
        rest.empty() ? "the end of the file"
                     : "`" + std::string(rest.substr(0, rest.find_first_of("\r\n"))) + "`";
    fail(Kind::kCorrupt, fmt::format("expected {}, but found {}", what, found));
  }

  // False at the end of the text.
  bool skip_blanks() {
    while (at_ < text_.size()) {
      if (text_[at_] == '#') {
        at_ = std::min(text_.find_first_of("\r\n", at_), text_.size());
      } else if (std::isspace(static_cast<unsigned char>(text_[at_]))) {
        ++at_;
      } else if (text_.substr(at_).starts_with("\xC2\xA0")) {  // Pasted from a web page.
        at_ += 2;
      } else {
        return true;
      }
    }
    return false;
  }

  char peek() { return skip_blanks() ? text_[at_] : '\0'; }
  bool is_at_quote() { return peek() == '"' || peek() == '\''; }

  bool take(char c) {
    if (peek() != c) return false;
    ++at_;
    return true;
  }

  std::string_view read_word() {
    const std::size_t begin = at_;
    while (at_ < text_.size() && is_word_part(text_[at_])) ++at_;
    return text_.substr(begin, at_ - begin);
  }

  std::string read_key() {
    const std::size_t begin = at_;
    if (text_[at_] == '[') {  // An extension: [package.Message.field]
      const std::size_t end = text_.find_first_of("]\r\n", at_);
      if (end == text_.npos || text_[end] != ']') expected("the name of a setting");
      at_ = end + 1;
      return std::string(text_.substr(begin, at_ - begin));
    }
    if (!std::isalpha(static_cast<unsigned char>(text_[at_])) && text_[at_] != '_') {
      expected("the name of a setting");
    }
    return std::string(read_word());
  }

  void read_field(Setting& block, int depth) {
    const std::size_t start = at_;
    const std::string key = read_key();
    if (!take(':') && peek() != '{' && peek() != '<' && peek() != '[') {
      at_ = start + key.size();
      expected(fmt::format("`:` or `{{` after `{}`", key));
    }
    if (!take('[')) return read_value(add(block, key, start), depth);
    if (take(']')) return;
    do {
      skip_blanks();
      Setting& item = add(block, key, at_);
      item.is_item = true;
      read_value(item, depth);
    } while (take(',') && peek() != ']');
    if (!take(']')) expected(fmt::format("`,` or `]` in the list `{}`", key));
  }

  Setting& add(Setting& block, const std::string& key, std::size_t start) {
    if (key.size() > 256) fail(Kind::kCorrupt, "the name of a setting is too long");
    if (settings_.each().size() > Settings::kMaxSettings) {
      fail(Kind::kUnchecked, "it has more settings than a config can be expected to");
    }
    return settings_.add(block, key, start);
  }

  void read_value(Setting& setting, int depth) {
    if (const char opener = peek(); opener == '{' || opener == '<') {
      ++at_;
      setting.is_block = true;
      return read_fields(setting, opener == '{' ? '}' : '>', depth + 1);
    }
    setting.begin = at_;
    if (is_at_quote()) {
      while (is_at_quote()) {  // Neighbouring strings are joined.
        read_string(setting.value);
        setting.end = at_;
      }
      return;
    }
    setting.value = read_word();
    setting.number = number_of(setting.value);
    setting.end = at_;
    if (setting.value.empty()) expected(fmt::format("a value for `{}`", setting.key));
    if (peek() == ':' || peek() == '{') {
      at_ = setting.start;
      fail(Kind::kCorrupt, fmt::format("`{}` has no value", setting.key));
    }
  }

  void read_string(std::string& value) {
    const char quote = text_[at_++];
    while (at_ < text_.size() && text_[at_] != '\n' && text_[at_] != '\r') {
      const char c = text_[at_++];
      if (c == quote) return;
      value += c == '\\' && at_ < text_.size() ? read_escape() : c;
    }
    fail(Kind::kCorrupt, fmt::format("a string lacks its closing {}", quote));
  }

  // An unknown escape keeps its backslash, as Python does for a Windows path.
  char read_escape() {
    constexpr std::string_view kLetters = "abfnrtv\\'\"?", kMeanings = "\a\b\f\n\r\t\v\\'\"?";
    if (const std::size_t known = kLetters.find(text_[at_]); known != kLetters.npos) {
      ++at_;
      return kMeanings[known];
    }
    const bool is_hex = text_[at_] == 'x';
    const std::string_view digits = is_hex ? text_.substr(at_ + 1, 2) : text_.substr(at_, 3);
    unsigned code = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), code, is_hex ? 16 : 8);
    if (error != std::errc()) return '\\';
    at_ = end - text_.data();
    return static_cast<char>(code);
  }

  Settings& settings_;
  std::string_view text_;
  std::size_t at_ = 0;
};

}  // namespace

Settings read_text_proto(std::string file, std::string text) {
  Settings settings(std::move(file), std::move(text), Syntax::kTextProto);
  Parser(settings).read_fields(settings.root(), '\0', 0);
  return settings;
}

}  // namespace whynan::formats
