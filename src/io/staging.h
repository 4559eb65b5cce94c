#pragma once

#include <filesystem>
#include <string_view>

namespace whynan::io {

// A hidden folder beside `target`, in which to build what will take its name. A kill leaves at most
// this folder, and never a half-written `target`. Everything here throws `WriteError`.
class Staging {
 public:
  explicit Staging(const std::filesystem::path& target);
  ~Staging();
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  const std::filesystem::path& folder() const { return folder_; }

 private:
  std::filesystem::path folder_;
};

// Moves a staged file or folder into place, once it is on the disk. Fails if `target` exists.
void publish(const std::filesystem::path& staged, const std::filesystem::path& target);

// Writes a whole file in one step, in place of any that is there. A pipe or a device is written to.
void replace_file(const std::filesystem::path& target, std::string_view bytes);

}  // namespace whynan::io
