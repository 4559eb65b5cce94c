#include "output/access.h"

#include <sys/stat.h>
#include <sys/xattr.h>

#include <algorithm>
#include <set>

#include "io/paths.h"

namespace whynan::output {
namespace {

namespace fs = std::filesystem;

enum class Audience { kOwner, kGroup, kEveryone };

// With an access control list, the mode no longer tells who may read.
bool has_list(const fs::path& path, const char* name) {
  return ::getxattr(path.c_str(), name, nullptr, 0) > 0;
}

// Narrows the audience, one source at a time.
class Survey {
 public:
  explicit Survey(const fs::path& folder) {
    std::error_code error;
    fs::path above = fs::canonical(folder, error);
    struct stat status{};
    if (error || ::stat(above.c_str(), &status) != 0) {
      audience_ = Audience::kOwner;
      return;
    }
    if (!has_list(above, "system.posix_acl_default")) group_ = status.st_gid;
    // The folders above the output guard it as well as they guard a source.
    while (judged_.insert(above).second) above = above.parent_path();
  }

  Audience audience() const { return audience_; }

  void add(const fs::path& source) {
    std::error_code ignored;
    if (!fs::is_directory(source, ignored)) return add_file(source);
    add_folders_from(source);
    const auto on_error = [&](const fs::path&, const std::string&) {
      audience_ = Audience::kOwner;
    };
    for (const fs::path& file : io::walk(source, on_error)) add_file(file);
  }

 private:
  void add_file(const fs::path& file) {
    if (audience_ == Audience::kOwner) return;
    narrow_to(file, S_IROTH);
    std::error_code ignored;
    const fs::path real = fs::is_symlink(file, ignored) ? fs::canonical(file, ignored) : file;
    if (const fs::path folder = real.parent_path() / ""; named_.insert(folder).second) {
      add_folders_from(folder.empty() ? "." : folder);
    }
  }

  void add_folders_from(const fs::path& innermost) {
    std::error_code ignored;
    for (fs::path folder = fs::canonical(innermost, ignored); judged_.insert(folder).second;
         folder = folder.parent_path()) {
      narrow_to(folder, S_IROTH | S_IXOTH);
    }
  }

  void narrow_to(const fs::path& path, mode_t of_others) {
    const mode_t of_group = of_others << 3;
    struct stat status{};
    if (::stat(path.c_str(), &status) != 0 || (status.st_mode & of_group) != of_group ||
        has_list(path, "system.posix_acl_access")) {
      audience_ = Audience::kOwner;
    } else if ((status.st_mode & of_others) != of_others) {
      audience_ =
          std::min(audience_, status.st_gid == group_ ? Audience::kGroup : Audience::kOwner);
    }
  }

  Audience audience_ = Audience::kEveryone;
  std::optional<gid_t> group_;  // That of the output, if its mode alone says what the group may do.
  std::set<fs::path> named_;    // Folders, as the sources spell them.
  std::set<fs::path> judged_;
};

}  // namespace

fs::perms denied_permissions(const Sources& sources, const fs::path& folder) {
  constexpr fs::perms kAllButOwner = fs::perms::group_all | fs::perms::others_all;
  if (!sources) return kAllButOwner;
  Survey survey(folder);
  for (const fs::path& source : *sources) {
    survey.add(source);
    if (survey.audience() == Audience::kOwner) return kAllButOwner;
  }
  return survey.audience() == Audience::kGroup ? fs::perms::others_all : fs::perms::none;
}

}  // namespace whynan::output
