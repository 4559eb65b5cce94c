#include "evidence/log_messages.h"

#include <algorithm>

#include "evidence/meaning.h"

namespace whynan {

bool is_numeric(Meaning meaning) {
  return meaning >= Meaning::kNanLoss && meaning <= Meaning::kScaleAtFloor;
}

bool is_secondary(Meaning meaning) {
  return meaning >= Meaning::kPeerLost && meaning <= Meaning::kLauncherReport;
}

const LoggedMessage* LogMessages::primary_error() const {
  const auto found = std::ranges::find_if_not(errors, is_secondary, &LoggedMessage::meaning);
  if (found != errors.end()) return &*found;
  return errors.empty() ? nullptr : &errors.front();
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
