#include "formats/csv_blocks.h"

#include <algorithm>
#include <utility>

namespace whynan::formats {
namespace {

constexpr std::size_t kFirstRead = std::size_t{1} << 16;
constexpr std::size_t kBlock = std::size_t{1} << 20;
// It is left for the next block, so a row of totals is in the last one, with the rows above it.
constexpr std::size_t kTail = std::size_t{16} << 10;
constexpr std::size_t kNone = std::string_view::npos;

}  // namespace

CsvReader CsvBlock::rows(const CsvDialect& dialect) const {
  return {io::open_memory(text), dialect, is_first, is_last};
}

CsvBlocks::CsvBlocks(io::SourcePtr text, const CsvDialect& dialect)
    : source_(std::move(text)), delimiter_(dialect.delimiter), body_offset_(dialect.body_offset) {}

bool CsvBlocks::next(CsvBlock& block) {
  if (is_drained_) return false;
  std::string& text = block.text;
  text.resize(std::max(text.size(), rest_.size()));
  std::size_t size = rest_.copy(text.data(), rest_.size());
  const std::size_t from = is_first_ ? body_offset_ : 0;
  std::size_t end = 0;
  while (end == 0) {
    // Doubling keeps a long row from being searched again for every piece.
    text.resize(size + std::max(size, is_first_ ? kFirstRead : kBlock));
    const std::size_t count = source_->read(std::span(text).subspan(size));
    size += count;
    // Past the limit, the block's reader names the row that is too long.
    is_drained_ = count == 0 || size > 4 * CsvReader::kLongestRow;
    if (is_drained_) break;
    if (size > from + 2 * kTail) end = last_boundary({text.data(), size - kTail}, from);
  }
  if (is_drained_) end = size;
  rest_.assign(text, end, size - end);
  text.resize(end);
  block.is_first = std::exchange(is_first_, false);
  block.is_last = is_drained_;
  return true;
}

std::size_t CsvBlocks::last_boundary(std::string_view text, std::size_t from) const {
  if (text.ends_with('\r')) text.remove_suffix(1);  // Its line feed may follow.
  std::size_t boundary = 0;
  for (std::size_t at = from; at < text.size();) {
    const std::size_t quote = text.find('"', at);
    const std::size_t last = text.substr(at, quote - at).find_last_of("\r\n");
    if (last != kNone) boundary = at + last + 1;
    if (quote == kNone) break;
    at = quote + 1;
    if (!starts_cell(text, from, quote)) continue;
    do {
      at = text.find('"', at);
      if (at == kNone) return boundary;
      at += 2;
    } while (at <= text.size() && text[at - 1] == '"');
    --at;
  }
  return boundary;
}

// Anywhere else, a quote is a character like any other.
bool CsvBlocks::starts_cell(std::string_view text, std::size_t from, std::size_t quote) const {
  for (std::size_t at = quote; at > from; --at) {
    const char before = text[at - 1];
    if (before == '\n' || before == '\r' || (before == delimiter_ && before != '\0')) return true;
    if (before == '\t' && delimiter_ == ' ') return true;
    if (before != ' ' && before != '\t') return false;
  }
  return true;
}

}  // namespace whynan::formats
