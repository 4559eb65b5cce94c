#pragma once

#include "rules/curves/course.h"

// How two failures relate.
namespace whynan::rules {

// The losses agree wherever both have one, so weights and order of data are the same.
bool have_equal_curves(const Course& a, const Course& b);
// Both are numbered, and the numbers are equal.
bool fail_at_same_step(const Course& a, const Course& b);
bool fail_at_other_steps(const Course& a, const Course& b);
// Two files of one run: a log and an event file, say, or the logs of two ranks.
bool are_one_run(const Course& a, const Course& b);
// `later` has a finite loss beyond the failure of `course`.
bool gets_past(const Attempt& later, const Course& course);

}  // namespace whynan::rules
