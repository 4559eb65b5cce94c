#include <fmt/format.h>
#include <gtest/gtest.h>

#include "scan_support.h"

namespace whynan::testing {
namespace {

using Rules = std::vector<std::string>;

constexpr std::string_view kImage = R"({"id": 1, "file_name": "a.jpg", "width": 4, "height": 5})";
constexpr std::string_view kBox = R"("bbox": [0, 1, 2, 3])";

std::string annotation(int id, std::string_view rest = kBox, std::string_view image = "1") {
  return fmt::format(R"({{"id": {}, "image_id": {}, "category_id": 3, {}}})", id, image, rest);
}

// The annotations are on the lines from 3 on.
std::string coco(const std::vector<std::string>& annotations, std::string_view images = kImage) {
  return fmt::format(
      "{{\"images\": [{}],\n\"annotations\": [\n{}\n],\n"
      "\"categories\": [{{\"id\": 3, \"name\": \"cat\", \"keypoints\": [\"ear\", \"tail\"]}}]}}",
      images, fmt::join(annotations, ",\n"));
}

class Coco : public ::testing::Test {
 protected:
  static ReportData check(std::string_view text) {
    write_file("set.json", text);
    return check_paths({"set.json"});
  }

  static Rules rules_with(std::string_view member) {
    return rules_in(check(coco({annotation(1, fmt::format("{}, {}", kBox, member))})));
  }

  std::string repaired(std::string_view text) {
    write_file("in/set.json", text);
    const std::string out = fmt::format("out{}", ++copies_);
    fix_paths({"in"}, out);
    EXPECT_EQ(verdict_of(check_paths({out + "/set.json"})), Verdict::kHealthy);
    return read_file(out + "/set.json");
  }

 private:
  Scratch scratch_;
  int copies_ = 0;
};

TEST_F(Coco, ReadsTheListsInAnyOrderAfterALongPreamble) {
  const ReportData report = check(fmt::format(
      R"({{"info": {{"description": "{}"}}, "annotations": [{}], "version": 2, "extra": [],)"
      R"( "categories": [{{"id": 3.0}}], "images": [{}]}})",
      std::string(200'000, 'x'), annotation(1, R"("bbox": [2, 1, -1, 3])", "1.0"), kImage));
  ASSERT_EQ(rules_in(report), Rules{"cause label/swapped-corners"});
  EXPECT_EQ(report.findings[0].where[0].line, std::nullopt);
}

TEST_F(Coco, ReadsTheNonFiniteNumbersThatPythonWrites) {
  for (const char* token : {"NaN", "Infinity", "-Infinity"}) {
    const ReportData report =
        check(coco({annotation(1), annotation(2, fmt::format(R"("bbox": [0, 1, {}, 3])", token))}));
    ASSERT_EQ(rules_in(report), Rules{"cause label/non-finite-box"}) << token;
    EXPECT_EQ(report.findings[0].where[0].line, 4);
  }
}

TEST_F(Coco, NamesTheLineOfInvalidJson) {
  for (const char* member : {R"("a": nan)", R"("a": [1 2])", R"("a": [1,])", R"("a": 1,)", R"("a")",
                             R"("a": "C:\data")", R"("a": "b": 1)", R"("a": 01)", R"('a': 1)",
                             R"("a": [1})", R"("a": {"b": [1}])", R"("a": )", R"("a": ["b": 1])"}) {
    const ReportData report = check(coco({annotation(1), annotation(2, member)}));
    ASSERT_EQ(rules_in(report), Rules{"cause file/corrupt"}) << member;
    EXPECT_GE(report.findings[0].where[0].line, 4) << member;
    EXPECT_LE(report.findings[0].where[0].line, 6) << member;
  }
  EXPECT_EQ(rules_with("\"a\": [\"caf\xe9\", \"\\ud800\\\"]\", null, true, {}, 1e-3]"), Rules{});
}

TEST_F(Coco, IsTruncatedAtEveryLength) {
  const std::string whole = coco({annotation(1), annotation(2)});
  for (std::size_t size = whole.find("a.jpg"); size < whole.size(); ++size) {
    EXPECT_EQ(rules_in(check(whole.substr(0, size))), Rules{"cause file/truncated"}) << size;
  }
}

TEST_F(Coco, ChecksPolygonsMasksAndKeypoints) {
  for (const char* good : {R"("segmentation": [[0, 0, 2, 0, 2, 2]])", R"("segmentation": [[]])",
                           R"("segmentation": {"size": [5, 4], "counts": [6, 3, 11]})",
                           R"("segmentation": {"size": [5, 4], "counts": "63204"})",
                           R"("keypoints": [1, 1, 2, 0, 0, 0])"}) {
    EXPECT_EQ(rules_with(good), Rules{}) << good;
  }
  for (const char* bad :
       {R"("segmentation": [[0, 0, 2, NaN, 2, 2]])", R"("segmentation": [0, 0, 2, 0, 2, 2])",
        R"("segmentation": {"size": [5, 4], "counts": [6, 3, 12]})",
        R"("segmentation": {"size": [4, 5], "counts": [6, 3, 11]})",
        R"("segmentation": {"size": [5, 4], "counts": "6320"})",
        R"("segmentation": {"size": [5, 4], "counts": "oooooooooooooooooooo0"})",
        R"("keypoints": [1, 1, 2, 0])", R"("keypoints": [1, 1, 2])"}) {
    EXPECT_EQ(rules_with(bad), Rules{"cause label/bad-segmentation"}) << bad;
  }
  EXPECT_EQ(rules_with(R"("segmentation": [[0, 0, 2, 2]])"),
            Rules{"warning label/bad-segmentation"});
}

TEST_F(Coco, ChecksIds) {
  EXPECT_EQ(rules_in(check(coco({annotation(1), annotation(1)}))),
            Rules{"cause label/duplicate-id"});
  EXPECT_EQ(rules_in(check(coco({annotation(1), annotation(2, kBox, "9")}))),
            Rules{"warning label/unknown-image"});
  EXPECT_EQ(rules_in(check(coco({annotation(1, kBox, "9")}))), Rules{"cause label/unknown-image"});
  EXPECT_EQ(rules_with(R"("category_id": 4)"), Rules{"cause label/unknown-class"});
  EXPECT_EQ(rules_in(check(coco({annotation(1)}, fmt::format("{0}, {0}", kImage)))),
            Rules{"warning label/duplicate-id"});
  EXPECT_EQ(rules_in(check(coco({annotation(1)},
                                fmt::format(R"({}, {{"id": 1, "file_name": "b.jpg", "width": 4, )"
                                            R"("height": 5}})",
                                            kImage)))),
            Rules{"cause label/duplicate-id"});
}

TEST_F(Coco, RepairDropsAnyChoiceOfAnnotationsAndKeepsTheRest) {
  for (int choice = 1; choice < 8; ++choice) {
    std::vector<std::string> all;
    std::vector<std::string> kept;
    for (int i = 0; i < 15; ++i) {
      const int bit = i == 14 ? 2 : i < 2 ? i : 3;  // The first two, and the last.
      const bool is_bad = ((choice >> bit) & 1) != 0;
      all.push_back(annotation(i, is_bad ? R"("bbox": [0, 1, NaN, 3])" : kBox));
      if (!is_bad) kept.push_back(all.back());
    }
    EXPECT_EQ(repaired(coco(all)), coco(kept)) << choice;
  }
}

TEST_F(Coco, RepairMendsIdsBoxesAndQuotes) {
  EXPECT_EQ(repaired(coco({annotation(7, R"("bbox": [2.3, 1.0, -2.1, 3], "area": -6.3)"),
                           annotation(7), annotation(3, kBox, "9"),
                           annotation(4, R"("bbox": ["0", 1, "2", 3])", R"("1")"), annotation(5)})),
            coco({annotation(7, R"("bbox": [0.2, 1.0, 2.1, 3], "area": 6.3)"), annotation(8),
                  annotation(4), annotation(5)}));
}

}  // namespace
}  // namespace whynan::testing
