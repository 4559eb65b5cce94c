#include "formats/logs/device_checks.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/text.h"
#include "formats/logs/quoted_line.h"

namespace whynan::formats {
namespace {

constexpr std::size_t kNone = std::string_view::npos;
constexpr std::size_t kMostChecks = 1000;
constexpr std::int64_t kLastCommandLine = 100'000;

std::string model_in(std::string_view command) {
  for (const std::string_view suffix : {".meta", ".pb", ".prototxt"}) {
    const std::size_t at = command.find(suffix);
    if (at == kNone) continue;
    const std::size_t begin = command.rfind(' ', at) + 1;
    return std::string(command.substr(begin, command.find(' ', at) - begin).substr(0, 300));
  }
  return "";
}

// Whether `value` is further from a sound one than `worst` is.
bool is_worse(double value, double worst) {
  return !std::isnan(worst) && (std::isnan(value) || std::abs(value) > worst);
}

}  // namespace

void DeviceCheckReader::add(const LogLine& line) {
  const std::string_view text =
      line.text.substr(std::min(line.text.find_first_not_of(' '), line.text.size()));
  if (text.starts_with("Result: ") && text.find('(') != kNone) {
    close();
    section_ = Section::kResult;
    check_.model = std::exchange(model_, {});
  } else if (text.starts_with("Obtained ") && text.find("(max allowed=") != kNone) {
    add_grade(line, text);
  } else if (line.number < kLastCommandLine && text.find("mvNCCheck ") != kNone) {
    close();
    if (std::string model = model_in(text); !model.empty()) model_ = std::move(model);
  } else if (section_ == Section::kResult && text.starts_with("Expected: ")) {
    section_ = Section::kExpected;
  } else if (section_ == Section::kResult || section_ == Section::kExpected) {
    add_value(line, trimmed(text));
  }
}

// `1) 17 0.303`: the place, the index and the value.
void DeviceCheckReader::add_value(const LogLine& line, std::string_view text) {
  const bool is_listed = text.size() > 3 && text.substr(1, 2) == ") ";
  const auto value = is_listed ? parse_number(text.substr(text.rfind(' ') + 1)) : std::nullopt;
  if (!value) {
    if (section_ == Section::kResult && !text.empty()) close();
    return;
  }
  ++values_;
  double& largest = section_ == Section::kResult ? check_.largest_result : check_.largest_expected;
  const bool is_largest = is_worse(*value, largest);
  if (is_largest) largest = std::abs(*value);
  if (section_ == Section::kResult && (is_largest || check_.result.line == 0)) {
    check_.result = quote_line(line);
  }
}

void DeviceCheckReader::add_grade(const LogLine& line, std::string_view text) {
  const bool is_first = text.starts_with("Obtained Min Pixel");
  if (is_first && section_ == Section::kGrades) close();
  section_ = Section::kGrades;
  const bool fails = text.find("Fail") != kNone;
  if (check_.verdict.line == 0 || (fails && !check_.has_failed)) check_.verdict = quote_line(line);
  check_.has_failed = check_.has_failed || fails;
  if (!is_first) return;
  const std::size_t begin = text.find(": ") + 2;
  check_.error = parse_number(text.substr(begin, text.find('%') - begin)).value_or(0);
}

void DeviceCheckReader::close() {
  if (section_ == Section::kGrades || (section_ == Section::kExpected && values_ > 1)) {
    if (checks_.size() == kMostChecks) {
      const auto passed = std::ranges::find(checks_, false, &DeviceCheck::has_failed);
      checks_.erase(passed == checks_.end() ? checks_.end() - 1 : passed);
    }
    checks_.push_back(std::move(check_));
  }
  check_ = {};
  values_ = 0;
  section_ = Section::kOutside;
}

std::vector<DeviceCheck> DeviceCheckReader::finish() {
  close();
  return std::move(checks_);
}

}  // namespace whynan::formats
