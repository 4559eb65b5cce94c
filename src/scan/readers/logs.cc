#include "base/text.h"
#include "evidence/settings.h"
#include "formats/logs/messages.h"
#include "scan/log_results.h"
#include "scan/reader.h"

namespace whynan::scan {
namespace {

constexpr std::size_t kPiece = std::size_t{64} << 10;

bool tells_of_a_run(std::string_view text) {
  return formats::has_known_message(text) || formats::has_loss_series(text);
}

// Settings and warnings may fill megabytes before the first step.
bool tells_of_a_run_later(const Input& input) {
  const io::SourcePtr text = input.open_text();
  for (std::string piece; !(piece = io::read_up_to(*text, kPiece)).empty();) {
    if (tells_of_a_run(piece)) return true;
  }
  return false;
}

bool is_log(const Input& input) {
  if (!input.encoding || input.text.empty()) return false;
  const std::string name = lower_case(input.path.filename().native());
  const std::string ending = lower_case(input.path.extension().native());
  const bool has_log_name = is_one_of(ending, {".log", ".out", ".err"}) ||
                            contains_any(name, {".log.", "log.txt", "stdout", "stderr"});
  // A folder's code and notes quote errors that no run has had.
  const bool is_writing = is_one_of(ending, {".py", ".sh", ".md", ".rst", ".html", ".ipynb"}) ||
                          formats::is_source_code(input.text);
  if (is_writing && !has_log_name && (!input.is_named || is_one_of(ending, {".py", ".sh"}))) {
    return false;
  }
  if (tells_of_a_run(input.text)) return true;
  const bool looks_like_one = has_log_name || formats::has_logger_lines(input.text);
  if (looks_like_one && input.is_named) return true;
  return (looks_like_one || input.is_named) && tells_of_a_run_later(input);
}

void scan_log(const Input& input, Results& results) {
  keep_log(input, formats::read_text_log(input.open_text(), input.text), results);
}

}  // namespace

std::vector<Reader> log_readers() { return {{"log", "lines", is_log, scan_log}}; }

}  // namespace whynan::scan
