#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

namespace whynan {

enum class Verdict { kHealthy, kFailing, kIncomplete };

struct CheckOptions {
  bool deep = false;  // Decode every image in full.
  int jobs = 0;       // Threads; 0 for one on each core.
};

// What a check found. The findings are in the JSON.
class Report {
 public:
  Verdict verdict() const;
  std::string to_json() const;
  // As the terminal shows it, without colour.
  std::string to_text() const;

 private:
  struct Contents;
  explicit Report(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}
  friend Report check(const std::vector<std::filesystem::path>&, const CheckOptions&);

  std::shared_ptr<const Contents> contents_;
};

// Reads datasets and configs, in any mix. A path may be a file, a folder, a glob or `name@N`.
// What cannot be read is part of the report, and makes it incomplete.
Report check(const std::vector<std::filesystem::path>& paths, const CheckOptions& options = {});

}  // namespace whynan
