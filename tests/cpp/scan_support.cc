#include "scan_support.h"

#include <cstdlib>
#include <fstream>
#include <stdexcept>

#include "finding/names.h"
#include "io/source.h"
#include "repair/copy.h"
#include "scan/scan.h"

namespace whynan::testing {

namespace fs = std::filesystem;

Scratch::Scratch() : previous_(fs::current_path()) {
  std::string name = fs::temp_directory_path() / "whynan-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make " + name);
  folder_ = name;
  fs::current_path(folder_);
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::current_path(previous_, ignored);
  fs::remove_all(folder_, ignored);
}

void write_file(const fs::path& path, std::string_view bytes) {
  if (path.has_parent_path()) fs::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << bytes;
}

std::string read_file(const fs::path& path) { return io::read_all(*io::open_file(path)); }

ReportData check_paths(const std::vector<std::string>& paths, bool is_deep) {
  return scan::report_of(*scan::run(paths, {.is_deep = is_deep}));
}

std::string fix_paths(const std::vector<std::string>& paths, const std::string& out,
                      std::optional<repair::Imputation> imputation) {
  return read_file(repair::write_copy(*scan::run(paths, {}), paths, out, imputation).changes_file);
}

std::vector<std::string> rules_in(const ReportData& report) {
  std::vector<std::string> rules;
  rules.reserve(report.findings.size());
  for (const Finding& finding : report.findings) {
    rules.push_back(std::string(name_of(finding.role)) + " " + std::string(finding.rule->id));
  }
  return rules;
}

}  // namespace whynan::testing
