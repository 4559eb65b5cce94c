#pragma once

#include <string>
#include <vector>

#include "evidence/log_line.h"
#include "evidence/log_messages.h"

namespace whynan::formats {

// Reads the output of mvNCCheck, which lists the largest values of the device and of the reference
// and then grades their difference.
class DeviceCheckReader {
 public:
  void add(const LogLine& line);
  std::vector<DeviceCheck> finish();

 private:
  enum class Section { kOutside, kResult, kExpected, kGrades };

  void add_value(const LogLine& line, std::string_view text);
  void add_grade(const LogLine& line, std::string_view text);
  void close();

  Section section_ = Section::kOutside;
  int values_ = 0;  // In the present check.
  std::string model_;
  DeviceCheck check_;
  std::vector<DeviceCheck> checks_;
};

}  // namespace whynan::formats
