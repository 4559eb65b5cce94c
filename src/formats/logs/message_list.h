#pragma once

#include <cstdint>
#include <vector>

#include "evidence/log_messages.h"

namespace whynan::formats {

// Collects errors and notices. It folds repeats, drops the middle of an endless series, and tells
// which errors the run outlived.
class MessageList {
 public:
  // Returns the entry that now stands for it, which lasts until the next call.
  LoggedMessage& add(LoggedMessage message);
  void note_progress() { ++progress_; }

  bool has_errors() const { return !errors_.empty(); }
  // The one that was last added or repeated, if no step has been logged since.
  LoggedMessage* latest_error();

  void move_into(LogMessages& messages);

 private:
  struct Entry {
    LoggedMessage message;
    std::int64_t progress = 0;  // At its last repeat.
    std::int64_t line = 0;      // Likewise.
  };

  LoggedMessage& add_notice(LoggedMessage notice);
  void mark_survivors();
  void give_ranks_to_assertions();

  std::vector<Entry> errors_;
  std::vector<LoggedMessage> notices_;
  std::size_t latest_ = 0;
  std::int64_t progress_ = 0;
  std::int64_t finish_line_ = 0;
};

}  // namespace whynan::formats
