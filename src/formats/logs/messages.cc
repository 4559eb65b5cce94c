#include "formats/logs/messages.h"

#include <utility>

#include "evidence/meaning.h"

namespace whynan::formats {
namespace {

bool is_nan_loss(std::string_view text) {
  return text.find("Model diverged with loss = NaN") != std::string_view::npos ||
         text.find("LossTensor is inf or nan") != std::string_view::npos;
}

}  // namespace

class MessageReader::State {
 public:
  LogMessages messages;
};

MessageReader::MessageReader() : state_(std::make_unique<State>()) {}
MessageReader::~MessageReader() = default;

void MessageReader::add(const LogLine& line) {
  if (!state_->messages.errors.empty() || !is_nan_loss(line.text)) return;
  state_->messages.errors.push_back(
      {.meaning = Meaning::kNanLoss,
       .source = {.line = static_cast<int>(line.number), .text = std::string(line.text)},
       .text = std::string(line.text),
       .rank = line.rank,
       .step = line.step});
}

LogMessages MessageReader::finish() { return std::move(state_->messages); }

bool has_known_message(std::string_view head) { return is_nan_loss(head); }

}  // namespace whynan::formats
