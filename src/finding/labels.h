#pragma once

// The labels of the notes that code looks for. Whoever writes such a note and whoever looks for it
// use the same name. Stored reports hold the words, so never change one.
namespace whynan::labels {

inline constexpr const char* kPath = "path";  // How the bad value came to do harm.
inline constexpr const char* kWhy = "why";    // The reasoning behind the finding.
inline constexpr const char* kSuspects =
    "suspects";                               // Possible causes. It goes once the cause is known.
inline constexpr const char* kNext = "next";  // The command to run next. It stays last.
inline constexpr const char* kResume = "resume";    // The checkpoint to resume from.
inline constexpr const char* kProved = "proved";    // It vouches for the fixes, so it follows them.
inline constexpr const char* kWrite = "write";      // A line of code, which is never wrapped.
inline constexpr const char* kSkipped = "skipped";  // How many batches were dropped for this cause.
inline constexpr const char* kPassedOver = "passed over";  // Likewise, evaluation batches.
inline constexpr const char* kOtherModes =
    "other modes";  // What the other values of `--on-nan` would do.

}  // namespace whynan::labels
