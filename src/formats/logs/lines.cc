#include "formats/logs/lines.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "base/text.h"
#include "formats/logs/letters.h"

namespace whynan::formats {
namespace {

constexpr std::string_view kNoBreakSpace = "\u00a0";  // In a log that was pasted from a page.
constexpr std::size_t kLongestFrame = std::size_t{256} << 10;
constexpr char kEscape = '\x1b';

// The offset of the first control character, or the size. Eight bytes are tested at a time.
std::size_t find_control(std::string_view text, std::size_t at) {
  constexpr std::uint64_t kOnes = 0x0101010101010101;
  for (std::uint64_t word = 0; at + sizeof word <= text.size(); at += sizeof word) {
    std::memcpy(&word, text.data() + at, sizeof word);
    if (((word - kOnes * ' ') & ~word & kOnes * 0x80) != 0) break;
  }
  while (at < text.size() && static_cast<unsigned char>(text[at]) >= ' ') ++at;
  return at;
}

// `text` starts with an escape.
std::size_t length_of_code(std::string_view text) {
  if (text.size() < 2) return 1;
  std::size_t at = 2;
  if (text[1] == '[') {
    while (at < text.size() && text[at] >= ' ' && text[at] < '@') ++at;
    ++at;
  } else if (text[1] == ']') {  // A title or a link.
    at = std::min(text.find_first_of("\a\x1b", at), text.size());
  } else if (text[1] == '(') {
    ++at;
  }
  return std::min(at, text.size());
}

bool accept(std::string_view& text, std::string_view start) {
  if (!text.starts_with(start)) return false;
  text.remove_prefix(start.size());
  return true;
}

std::optional<std::int64_t> accept_rank(std::string_view& text) {
  constexpr std::size_t kMostDigits = 6;
  std::int64_t rank = 0;
  std::size_t digits = 0;
  for (; digits < std::min(text.size(), kMostDigits) && is_digit(text[digits]); ++digits) {
    rank = rank * 10 + (text[digits] - '0');
  }
  text.remove_prefix(digits);
  return digits > 0 ? std::optional(rank) : std::nullopt;
}

std::optional<std::int64_t> accept_task_label(std::string_view& text) {
  std::string_view rest = text;
  while (rest.starts_with(' ')) rest.remove_prefix(1);
  const auto rank = accept_rank(rest);
  if (!rank || !accept(rest, ":") || !(rest.empty() || accept(rest, " "))) return {};
  text = rest;
  return rank;
}

// `[rank3]:`, `[default3]:`, `[1,3]<stderr>:` or `[3]<stdout>:`.
std::optional<std::int64_t> accept_bracket(std::string_view& text) {
  std::string_view rest = text;
  if (!accept(rest, "[")) return {};
  const bool is_named = accept(rest, "rank") || accept(rest, "default");
  auto rank = accept_rank(rest);
  if (!is_named && accept(rest, ",")) rank = accept_rank(rest);
  const bool is_closed =
      is_named ? accept(rest, "]:") : accept(rest, "]<stdout>:") || accept(rest, "]<stderr>:");
  if (!rank || !is_closed) return {};
  if (is_named) accept(rest, " ");
  text = rest;
  return rank;
}

// A tqdm bar does not end its line, so the next message follows its last bracket.
std::size_t end_of_bar(std::string_view frame) {
  const std::size_t bar = frame.find('|');
  if (bar == frame.npos || bar == 0 || frame[bar - 1] != '%') return frame.size();
  int depth = 0;
  for (std::size_t at = frame.find('[', bar); at < frame.size(); ++at) {
    depth += static_cast<int>(frame[at] == '[') - static_cast<int>(frame[at] == ']');
    if (depth == 0) return at + 1;
  }
  return frame.size();
}

}  // namespace

bool has_task_labels(std::string_view head) {
  std::set<std::int64_t> labels;
  std::size_t labelled = 0;
  bool labels_prose = false;
  while (!head.empty()) {
    std::string_view line = head.substr(0, head.find('\n'));
    head.remove_prefix(std::min(line.size() + 1, head.size()));
    const auto label = accept_task_label(line);
    if (!label) continue;
    labels.insert(*label);
    ++labelled;
    const bool is_numeric = line.find(" avg") != line.npos || line.find("oss") != line.npos;
    labels_prose = labels_prose || !is_numeric || line.find("step") != line.npos ||
                   line.find("iter") != line.npos;
  }
  return labels_prose && labels.size() * 3 <= labelled * 2;
}

LogLines::LogLines(io::SourcePtr text, bool has_task_labels)
    : source_(std::move(text)), has_task_labels_(has_task_labels) {}

LogLine* LogLines::next() {
  if (after_bar_.empty()) {
    if (!next_frame()) return nullptr;
  } else {
    frame_ = after_bar_;
  }
  take_rank(frame_);
  const std::size_t end = end_of_bar(frame_);
  line_.text = frame_.substr(0, end);
  after_bar_ = trimmed(frame_.substr(end));
  return &line_;
}

// srun labels what torchrun has already labelled; the inner one is the rank.
void LogLines::take_rank(std::string_view& frame) {
  if (has_task_labels_) {
    if (const auto rank = accept_task_label(frame)) line_.rank = rank;
  }
  while (const auto rank = accept_bracket(frame)) line_.rank = rank;
}

bool LogLines::fill() {
  // The buffer starts small, as most of what is probed is.
  const std::size_t wanted = std::clamp(2 * buffer_.size(), kLongestFrame / 16, 2 * kLongestFrame);
  buffer_.resize(wanted);
  std::memmove(buffer_.data(), buffer_.data() + start_, end_ - start_);
  end_ -= std::exchange(start_, 0);
  const std::size_t added = source_->read(std::span(buffer_).subspan(end_));
  end_ += added;
  return added > 0;
}

bool LogLines::next_frame() {
  while (true) {
    const std::string_view rest(buffer_.data() + start_, std::min(end_ - start_, kLongestFrame));
    bool has_codes = false;
    std::size_t length = find_control(rest, 0);
    for (; length < rest.size(); length = find_control(rest, length + 1)) {
      const char control = rest[length];
      if (control == '\n' || control == '\r' || control == '\b') break;
      has_codes = has_codes || control != '\t';
    }
    const bool is_ended = length < rest.size();
    if (!is_ended && length < kLongestFrame && !is_drained_) {
      is_drained_ = !fill();
      continue;
    }
    if (rest.empty()) return false;
    if (length == kLongestFrame) {
      const std::size_t blank = rest.rfind(' ');
      if (blank != rest.npos && blank > length / 2) length = blank;
    }
    const bool ends_line = is_ended && rest[length] == '\n';
    const bool is_first = std::exchange(starts_line_, ends_line);
    if (is_first) {
      ++line_.number;
      line_.rank.reset();
    }
    start_ += length + (is_ended ? 1 : 0);
    while (!ends_line && start_ < end_ && buffer_[start_] == '\b') ++start_;
    // Nothing stands between the two bytes of a CRLF, or before the return that starts a bar.
    if (length == 0 && !is_first) continue;
    frame_ = rest.substr(0, length);
    if (has_codes || frame_.find(kNoBreakSpace) != frame_.npos) frame_ = without_codes(frame_);
    return true;
  }
}

std::string_view LogLines::without_codes(std::string_view frame) {
  cleaned_.clear();
  while (!frame.empty()) {
    const std::size_t plain = find_control(frame, 0);
    cleaned_.append(frame.substr(0, plain));
    frame.remove_prefix(plain);
    if (frame.empty()) break;
    if (frame.front() == '\t') cleaned_ += '\t';
    frame.remove_prefix(frame.front() == kEscape ? length_of_code(frame) : 1);
  }
  std::size_t kept = 0;
  for (std::size_t at = 0; at < cleaned_.size(); ++at) {
    const bool is_space = std::string_view(cleaned_).substr(at).starts_with(kNoBreakSpace);
    cleaned_[kept++] = is_space ? ' ' : cleaned_[at];
    if (is_space) ++at;
  }
  cleaned_.resize(kept);
  return cleaned_;
}

}  // namespace whynan::formats
