#include "evidence/log_messages.h"

#include <algorithm>

#include "evidence/meaning.h"

namespace whynan {

bool is_vague(Meaning meaning) { return meaning <= Meaning::kDeviceAssert; }

bool is_numeric(Meaning meaning) {
  return meaning >= Meaning::kNanLoss && meaning <= Meaning::kScaleAtFloor;
}

bool is_secondary(Meaning meaning) {
  return meaning >= Meaning::kPeerLost && meaning <= Meaning::kLauncherReport;
}

bool is_from_outside(Meaning meaning) {
  return meaning == Meaning::kInterrupted || meaning == Meaning::kTimeLimit;
}

bool is_notice(Meaning meaning) { return meaning >= Meaning::kNanNotice; }

const LoggedMessage* LogMessages::primary_error() const {
  const auto interrupt = std::ranges::find_if(errors, [](const LoggedMessage& error) {
    return error.meaning == Meaning::kInterrupted && !error.is_survived;
  });
  const auto weight = [&](const LoggedMessage& error) {
    if (error.is_survived) return 0;
    // Ctrl-C brings down the workers and threads of its process.
    if (interrupt != errors.end() && &error > &*interrupt && error.rank == interrupt->rank)
      return 1;
    if (error.meaning == Meaning::kLauncherReport) return 1;
    // Each of these brings the others about, so the first one counts.
    if (error.meaning == Meaning::kPeerLost || is_from_outside(error.meaning)) return 2;
    // Launchers kill the processes that outlive a failure.
    if (error.meaning == Meaning::kKilled) return 4;
    if (error.meaning == Meaning::kDeviceAssert) return 6;
    return is_vague(error.meaning) ? 5 : 7;
  };
  const auto found = std::ranges::max_element(errors, {}, weight);
  return found == errors.end() || found->is_survived ? nullptr : &*found;
}

const LoggedMessage* LogMessages::numeric_stop() const {
  const LoggedMessage* error = primary_error();
  return error && is_numeric(error->meaning) ? error : nullptr;
}

const LoggedMessage* LogMessages::notice(Meaning meaning) const {
  const auto found = std::ranges::find(notices, meaning, &LoggedMessage::meaning);
  return found == notices.end() ? nullptr : &*found;
}

const LoggedSetting* LogMessages::setting(std::string_view name) const {
  const auto found = std::ranges::find(settings, name, &LoggedSetting::name);
  return found == settings.end() ? nullptr : &*found;
}

}  // namespace whynan
