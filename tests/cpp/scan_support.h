#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "finding/report.h"
#include "repair/change.h"

namespace whynan::testing {

// A temporary folder, which is the working folder for as long as it lives.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

 private:
  std::filesystem::path previous_, folder_;
};

// Makes the folders above it too.
void write_file(const std::filesystem::path& path, std::string_view bytes);
std::string read_file(const std::filesystem::path& path);

ReportData check_paths(const std::vector<std::string>& paths, bool is_deep = false);
// As `whynan check --fix OUT`. Returns the list of changes.
std::string fix_paths(const std::vector<std::string>& paths, const std::string& out,
                      std::optional<repair::Imputation> imputation = {});

// "cause label/swapped-corners", for each finding.
std::vector<std::string> rules_in(const ReportData& report);

}  // namespace whynan::testing
