#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include "evidence/log_line.h"
#include "formats/logs/fields.h"
#include "formats/logs/lines.h"

namespace whynan::formats {

// Picks the lines of a very long log that are worth parsing.
//
// Nearly all lines of such a log repeat an earlier one with other digits, and a curve keeps only a
// sample of them anyway. So each line is reduced to its shape: its length and its characters, with
// all digits alike. `nan` and every message change the shape. Lines wait in a queue, so that those
// before a new shape are still there when it turns up.
class Skimmer {
 public:
  static constexpr std::int64_t kReadInFull = 100'000;

  explicit Skimmer(LogLines lines) : lines_(std::move(lines)) {}

  // As `LogLines::next`. Lines that were read before a `ReadError` come out before it is thrown.
  LogLine* next();

 private:
  enum class Interest : std::uint8_t {
    kNone,
    kState,      // It starts an epoch, so later lines depend on it.
    kMessage,    // An error or a notice.
    kNonFinite,  // A metric.
  };

  struct Shape {
    std::uint64_t hash = 0;
    std::int64_t last_seen = 0;
    Interest interest = Interest::kNone;
  };

  struct Waiting {
    std::string text;
    LogLine line;
    bool is_wanted = false;
  };

  void take_in();
  void want_surroundings(std::int64_t before, std::int64_t after);
  Interest interest_of(std::string_view text);

  LogLines lines_;
  std::vector<Shape> shapes_;
  std::vector<Waiting> queue_;  // A ring.
  // Lines are counted as they come in and go out.
  std::int64_t in_ = 0;
  std::int64_t out_ = 0;
  std::int64_t wanted_until_ = 0;
  std::int64_t released_until_ = 0;
  bool is_drained_ = false;
  std::exception_ptr error_;
  Fields fields_;
  MetricNames names_;
};

}  // namespace whynan::formats
