#include "output/output.h"

#include <gmock/gmock.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>

#include "capsule/file.h"
#include "report/html/page.h"
#include "report/json.h"
#include "scan_support.h"

namespace whynan::output {
namespace {

namespace fs = std::filesystem;
using testing::read_file;
using testing::write_file;
using Paths = std::vector<fs::path>;

class Output : public ::testing::Test {
 protected:
  ~Output() override { ::umask(umask_); }

  static void set_mode(const fs::path& path, int mode) { fs::permissions(path, fs::perms(mode)); }
  static int mode_of(const fs::path& path) {
    return static_cast<int>(fs::status(path).permissions());
  }
  static int mode_from(const Sources& sources, const fs::path& target = "out") {
    fs::remove(target);
    write(Kind::kCopy, target, "data", sources);
    return mode_of(target);
  }
  static std::ptrdiff_t entries() { return std::distance(fs::directory_iterator("."), {}); }

 private:
  testing::Scratch scratch_;
  mode_t umask_ = ::umask(022);
};

TEST_F(Output, ReplacesOnlyItsOwnKind) {
  const std::map<Kind, std::string> samples{{Kind::kReport, report::to_json({})},
                                            {Kind::kPage, report::to_html({})},
                                            {Kind::kCapsule, capsule::bytes_of({})},
                                            {Kind::kState, "weights"},
                                            {Kind::kCopy, "a,b\n1,2\n"}};
  for (const auto& [first, bytes] : samples) {
    for (const auto& [second, later] : samples) {
      fs::remove("out");
      write(first, "out", bytes, kUnknownSources);
      const std::string before = read_file("out");
      if (first == second && first != Kind::kCopy) {
        write(second, "out", later + " ", kUnknownSources);
        EXPECT_EQ(read_file("out").size(), before.size() + 1);
      } else {
        EXPECT_THROW(require_writable(second, "out"), io::WriteError);
        EXPECT_THROW(write(second, "out", later, kUnknownSources), io::WriteError);
        EXPECT_EQ(read_file("out"), before);
      }
      EXPECT_EQ(entries(), 1);
    }
  }
}

TEST_F(Output, SparesLookAlikes) {
  for (const char* text : {"{\n  \"schema\": {\"type\": \"object\"}\n}\n",
                           "{\n  \"schema\": 1,\n  \"lr\": 0.1\n}\n", "<!doctype html><p>", "\n"}) {
    write_file("mine", text);
    for (const Kind kind : {Kind::kReport, Kind::kPage, Kind::kCapsule, Kind::kState}) {
      EXPECT_THROW(write(kind, "mine", "new", kUnknownSources), io::WriteError) << text;
    }
  }
}

TEST_F(Output, JudgesAgainWhenItPublishes) {
  for (const char* name : {"out", "out.data"}) {
    {
      const Draft draft(Kind::kCopy, "out");
      write_file(draft.path(), "new");
      write_file(draft.path().native() + ".data", "new");
      EXPECT_EQ(mode_of(draft.path().parent_path()), 0700);
      write_file(name, "mine");
      EXPECT_THROW(draft.publish(kUnknownSources), io::WriteError);
    }
    EXPECT_EQ(read_file(name), "mine");
    EXPECT_EQ(entries(), 1);
    fs::remove(name);
  }
}

TEST_F(Output, IsNoMoreReadableThanItsSources) {
  write_file("open", "");
  write_file("data", "");
  for (const auto& [mode, expected] :
       std::map<int, int>{{0666, 0644}, {0644, 0644}, {0640, 0640}, {0604, 0600}, {0400, 0600}}) {
    set_mode("data", mode);
    EXPECT_EQ(mode_from(Paths{"open", "data"}), expected) << std::oct << mode;
  }
  EXPECT_EQ(mode_from(kUnknownSources), 0600);
  EXPECT_EQ(mode_from(Paths{"gone"}), 0600);
  ::umask(077);
  EXPECT_EQ(mode_from(Paths{"open"}), 0600);
}

TEST_F(Output, CountsTheFoldersThatGuardASource) {
  write_file("home/set/data", "");
  fs::create_symlink("home/set/data", "link");
  EXPECT_EQ(mode_from(Paths{"link", "home"}), 0644);
  set_mode("home", 0700);
  for (const char* source : {"home/set/data", "home/set", "link"}) {
    EXPECT_EQ(mode_from(Paths{source}), 0600) << source;
    EXPECT_EQ(mode_from(Paths{source}, "home/out"), 0644) << source;
  }
}

TEST_F(Output, IsClosedToAnotherGroupThanThatOfItsSource) {
  write_file("data", "");
  set_mode("data", 0640);
  if (::chown("data", ::geteuid(), ::getegid() + 1) != 0) GTEST_SKIP() << "it needs a second group";
  EXPECT_EQ(mode_from(Paths{"data"}), 0600);
}

TEST_F(Output, StaysAsPrivateAsTheFileThatItReplaces) {
  write_file("out", "");
  set_mode("out", 0600);
  write(Kind::kReport, "out", report::to_json({}), Paths{});
  EXPECT_EQ(mode_of("out"), 0600);
  set_mode("out", 0400);
  EXPECT_THROW(require_writable(Kind::kReport, "out"), io::WriteError);
}

}  // namespace
}  // namespace whynan::output
