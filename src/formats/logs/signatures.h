#pragma once

#include <optional>
#include <string_view>

#include "evidence/meaning.h"
#include "formats/logs/phrases.h"

namespace whynan::formats {

// Where a phrase must stand to have its meaning.
enum class Scope {
  kAnywhere,
  kRaised,    // In the text of an exception.
  kHomeMade,  // Anywhere, but the words around it may deny it, or say that the run goes on.
};

struct SignatureMatch {
  Meaning meaning{};
  Scope scope{};
  PhraseMatch at{};
};

// What one pass over a line finds.
struct Signs {
  std::vector<SignatureMatch> signatures{};      // The most telling comes first.
  bool has_stack = false;                        // Frames follow, or are on this line.
  bool has_forward_stack = false;                // Those of anomaly detection.
  bool is_ignored_exception = false;             // Python reports the next one, and carries on.
  bool is_thread_exception = false;              // The next one ends only its thread.
  std::optional<std::int64_t> failed_process{};  // The one that the next traceback is from.
};

Signs signs_in(std::string_view line);

}  // namespace whynan::formats
