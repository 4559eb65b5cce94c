#include <fmt/core.h>
#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "io/read_error.h"
#include "io/text.h"

namespace whynan::io {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kReplacement = "\uFFFD";
constexpr std::size_t kBuffer = std::size_t{64} << 10;

struct Form {
  std::string_view mark;
  const char* name = "UTF-8";
  std::size_t unit = 1;  // In bytes.
};

// In the order of `Encoding`. The mark of UTF-32 comes first, as it starts with that of UTF-16.
constexpr auto kForms = std::to_array<Form>({{""},
                                             {"\xef\xbb\xbf"},
                                             {"\xff\xfe\0\0"sv, "UTF-32LE", 4},
                                             {"\0\0\xfe\xff"sv, "UTF-32BE", 4},
                                             {"\xff\xfe", "UTF-16LE", 2},
                                             {"\xfe\xff", "UTF-16BE", 2}});

const Form& form_of(Encoding encoding) { return kForms.at(static_cast<std::size_t>(encoding)); }

// Runs `iconv` over a text that comes in pieces.
class Converter {
 public:
  // `replacement` is written in place of each `unit` bytes that are no character.
  Converter(const char* from, const char* to, std::size_t unit, std::string_view replacement)
      : handle_(iconv_open(to, from)), unit_(unit), replacement_(replacement) {
    if (reinterpret_cast<std::intptr_t>(handle_) == -1) {
      throw ReadError(ReadError::Kind::kUnchecked,
                      fmt::format("this system cannot convert text from {} to {}", from, to));
    }
  }
  ~Converter() { iconv_close(handle_); }
  Converter(const Converter&) = delete;
  Converter& operator=(const Converter&) = delete;

  // A character that is cut short waits for the next piece.
  std::string convert(std::string_view piece) {
    pending_ += piece;
    constexpr std::size_t kWidestCharacter = 4;
    std::string text(kWidestCharacter * pending_.size(), '\0');
    char *in = pending_.data(), *out = text.data();
    std::size_t left = pending_.size(), room = text.size();
    while (iconv(handle_, &in, &left, &out, &room) == std::size_t(-1) && errno == EILSEQ &&
           left >= unit_ && room >= replacement_.size()) {
      out += replacement_.copy(out, room);
      room -= replacement_.size();
      in += unit_;
      left -= unit_;
    }
    pending_.erase(0, pending_.size() - left);
    text.resize(text.size() - room);
    return text;
  }

 private:
  iconv_t handle_;
  std::size_t unit_;
  std::string replacement_, pending_;
};

class Decoder : public Source {
 public:
  Decoder(SourcePtr source, const Form& form)
      : source_(std::move(source)), converter_(form.name, "UTF-8", form.unit, kReplacement) {}

  std::size_t read(std::span<char> buffer) override {
    while (text_.size() - start_ < buffer.size()) {
      const std::string more = read_up_to(*source_, kBuffer);
      if (more.empty()) break;
      text_.erase(0, std::exchange(start_, 0));
      text_ += converter_.convert(more);
    }
    const std::size_t count = text_.copy(buffer.data(), buffer.size(), start_);
    start_ += count;
    return count;
  }

 private:
  SourcePtr source_;
  Converter converter_;
  std::string text_;
  std::size_t start_ = 0;
};

class Encoder : public Sink {
 public:
  Encoder(Sink& sink, const Form& form) : sink_(sink) {
    sink.write(form.mark);
    if (form.unit == 1) return;
    converter_.emplace("UTF-8", form.name, 1,
                       Converter("UTF-8", form.name, 1, "").convert(kReplacement));
  }

  void write(std::string_view bytes) override {
    if (!converter_) return sink_.write(bytes);
    sink_.write(converter_->convert(bytes));
  }
  void finish() override {}

 private:
  Sink& sink_;
  std::optional<Converter> converter_;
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
  for (std::size_t index = 1; index < kForms.size(); ++index) {
    const auto marked = static_cast<Encoding>(index);
    if (head.starts_with(form_of(marked).mark) && looks_like_text(decode_head(head, marked))) {
      return marked;
    }
  }
  return looks_like_text(head) ? std::optional(Encoding::kBytes) : std::nullopt;
}

SourcePtr decoded(SourcePtr source, Encoding encoding) {
  const Form& form = form_of(encoding);
  read_up_to(*source, form.mark.size());
  return form.unit == 1 ? std::move(source) : std::make_unique<Decoder>(std::move(source), form);
}

std::string decode_head(std::string_view head, Encoding encoding) {
  const Form& form = form_of(encoding);
  head.remove_prefix(std::min(head.size(), form.mark.size()));
  if (form.unit == 1) return std::string(head);
  return Converter(form.name, "UTF-8", form.unit, kReplacement).convert(head);
}

SinkPtr encoded(Sink& sink, Encoding encoding) {
  return std::make_unique<Encoder>(sink, form_of(encoding));
}

std::string from_code_page(std::string_view text, const std::string& code_page) {
  return Converter(code_page.c_str(), "UTF-8", 1, kReplacement).convert(text);
}

}  // namespace whynan::io
