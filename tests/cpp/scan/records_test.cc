#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "formats/example.h"
#include "formats/tfrecord.h"
#include "io/compression.h"
#include "scan/picture_support.h"
#include "scan_support.h"

namespace whynan::testing {
namespace {

using namespace std::string_literals;
using formats::Feature;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

struct StringSink : io::Sink {
  void write(std::string_view more) override { bytes += more; }
  void finish() override {}
  std::string bytes;
};

std::string framed(const std::string& data) {
  StringSink sink;
  formats::write_record(data, sink);
  return sink.bytes;
}

std::string compressed(const std::string& bytes, io::Compression compression) {
  StringSink sink;
  const io::SinkPtr packer = io::compressed(sink, compression);
  packer->write(bytes);
  packer->finish();
  return sink.bytes;
}

Feature floats(std::string_view key, std::vector<float> values) {
  return {.key = key, .type = Feature::Type::kFloat, .floats = std::move(values)};
}
Feature ints(std::string_view key, std::vector<std::int64_t> values) {
  return {.key = key, .type = Feature::Type::kInt64, .ints = std::move(values)};
}
Feature texts(std::string_view key, std::vector<std::string_view> values) {
  return {.key = key, .type = Feature::Type::kBytes, .bytes = std::move(values)};
}

std::string row(float value) { return framed(formats::serialise({{floats("depth", {value})}})); }

std::string rows(int count) {
  std::string bytes;
  for (int i = 0; i < count; ++i) bytes += row(static_cast<float>(i + 1));
  return bytes;
}

// An image with two boxes. `changes` replace features, or are added.
std::string detection(const std::vector<Feature>& changes = {}) {
  const std::string image = jpeg_picture();
  std::vector features{texts("image/encoded", {image}),
                       texts("image/source_id", {"7"}),
                       ints("image/width", {64}),
                       ints("image/height", {48}),
                       floats("image/object/bbox/xmin", {0.125, 0.5}),
                       floats("image/object/bbox/xmax", {0.25, 0.75}),
                       floats("image/object/bbox/ymin", {0.125, 0.5}),
                       floats("image/object/bbox/ymax", {0.25, 0.75}),
                       ints("image/object/class/label", {1, 2})};
  for (const Feature& change : changes) {
    const auto old = std::ranges::find(features, change.key, &Feature::key);
    (old == features.end() ? features.emplace_back() : *old) = change;
  }
  return framed(formats::serialise({features}));
}

class Records : public ::testing::Test {
 protected:
  static ReportData check(const std::string& bytes) {
    write_file("train.record", bytes);
    return check_paths({"train.record"});
  }

  static std::string repaired(const std::string& bytes) {
    write_file("data/train.record", bytes);
    std::filesystem::remove_all("out");
    fix_paths({"data"}, "out");
    EXPECT_EQ(verdict_of(check_paths({"out"})), Verdict::kHealthy);
    for (const auto& entry : std::filesystem::recursive_directory_iterator("out")) {
      if (entry.path().filename() == "train.record") return read_file(entry.path());
    }
    return "no copy";
  }

  Scratch scratch;
};

TEST_F(Records, TheChecksumIsTensorFlows) {
  EXPECT_THAT(framed("123456789"), ::testing::EndsWith("\xe5\xb0\x8a\xc7"));
}

TEST_F(Records, TrainingNeedsTheMasksThatTheConfigAsksFor) {
  const std::string mask = png_picture({0, 1});
  const auto rules_with = [](const std::string& config, const std::string& training) {
    write_file("a.config", config);
    write_file("train.record", training);
    write_file("val.record", detection());
    return rules_in(check_paths({"a.config", "train.record", "val.record"}));
  };
  for (const char* config : {"train_input_reader { load_instance_masks: true }",
                             "checkpoint: 'a'\nmaskrcnn_config { include_mask: True }"}) {
    const auto is_missing = Contains("cause label/missing-mask");
    EXPECT_THAT(rules_with(config, detection()), is_missing);
    EXPECT_THAT(rules_with(config, detection({texts("image/object/mask", {mask, mask})})),
                ::testing::Not(is_missing));
  }
  EXPECT_THAT(rules_with("train_input_reader { load_instance_masks: false }", detection()),
              IsEmpty());
}

TEST_F(Records, AreToldByContentOrElseByName) {
  write_file("by-content.bin", row(NAN));
  EXPECT_THAT(rules_in(check_paths({"by-content.bin"})),
              ElementsAre("cause input/non-finite-feature"));
  EXPECT_EQ(verdict_of(check("")), Verdict::kHealthy);
  EXPECT_THAT(rules_in(check("<html>Not found</html>")), ElementsAre("cause file/corrupt"));
}

TEST_F(Records, ACutNamesItsRecordAndOffset) {
  const std::string whole = rows(3);
  const std::size_t each = whole.size() / 3;
  for (std::size_t size = 1; size < whole.size(); ++size) {
    const ReportData report = check(whole.substr(0, size));
    if (size % each == 0) {
      EXPECT_EQ(verdict_of(report), Verdict::kHealthy);
      continue;
    }
    ASSERT_THAT(rules_in(report), ElementsAre("cause file/truncated")) << size;
    EXPECT_EQ(report.findings[0].where[0].record, size / each);
    EXPECT_THAT(report.findings[0].message,
                HasSubstr("byte " + std::to_string(size / each * each)));
  }
  EXPECT_EQ(repaired(rows(2) + whole.substr(0, whole.size() - 1)), rows(2) + rows(2));
}

TEST_F(Records, AnyChangedByteCostsOnlyItsRecord) {
  for (std::size_t i = 0; i < row(1).size(); ++i) {
    std::string middle = row(2);
    middle[i] ^= 1;
    const ReportData report = check(row(1) + middle + row(3));
    ASSERT_THAT(rules_in(report), ElementsAre("cause file/corrupt"));
    EXPECT_EQ(report.findings[0].where[0].record, 1);
    EXPECT_EQ(repaired(row(1) + middle + rows(3)), row(1) + rows(3));
  }
}

TEST_F(Records, CompressionIsACauseOnlyForAReaderThatLacksIt) {
  write_file("pipeline.config", R"(model { ssd { num_classes: 2 } }
train_config { batch_size: 1 }
train_input_reader { tf_record_input_reader { input_path: "train.record" } })");
  for (const auto compression : {io::Compression::kGzip, io::Compression::kZlib}) {
    const std::string bytes = compressed(detection() + detection(), compression);
    EXPECT_THAT(rules_in(check(bytes)), IsEmpty());
    EXPECT_THAT(rules_in(check_paths({"pipeline.config"})),
                Contains("cause file/compressed-records"));
    EXPECT_THAT(rules_in(check(bytes.substr(0, bytes.size() - 20))),
                ElementsAre("cause file/truncated"));
  }
}

TEST_F(Records, OtherContentsAreUncheckedUnlessAmongExamples) {
  EXPECT_EQ(verdict_of(check(framed("plain text"))), Verdict::kIncomplete);
  EXPECT_THAT(rules_in(check(rows(2) + framed("plain text"))), ElementsAre("cause file/corrupt"));
  EXPECT_EQ(repaired(rows(4) + framed("plain text")), rows(4));
}

TEST_F(Records, SequencesAndUnpackedListsAreRead) {
  // feature_lists { key: "x" value { feature { float_list { value: inf } } } }
  const std::string data = "\x12\x10\x0a\x0e\x0a\x01x\x12\x09\x0a\x07\x12\x05\x0d\0\0\x80\x7f"s;
  const ReportData report = check(framed(data));
  ASSERT_THAT(rules_in(report), ElementsAre("cause input/non-finite-feature"));
  EXPECT_EQ(report.findings[0].where[0].field, "x");
  for (std::size_t size = 1; size < data.size(); ++size) {
    EXPECT_FALSE(formats::parse_example(data.substr(0, size))) << size;
  }
}

TEST_F(Records, SentinelsAndOutliersAreJudgedAgainstTheRest) {
  for (const float value : {-9999.0F, 9.96921e36F, 3e7F}) {
    const ReportData report = check(rows(20) + row(value));
    ASSERT_THAT(rules_in(report), ElementsAre("cause input/absurd-feature"));
    EXPECT_EQ(report.findings[0].where[0].record, 20);
    EXPECT_EQ(report.findings[0].where[0].field, "depth");
    EXPECT_EQ(repaired(rows(20) + row(value)), rows(20));
  }
  EXPECT_THAT(rules_in(check(row(-30000) + row(-32768) + row(31000))), IsEmpty());
  EXPECT_THAT(rules_in(check(row(1.7e9F) + row(0) + row(1.8e9F))), IsEmpty());
}

TEST_F(Records, DetectionKeysReachTheRulesForSamples) {
  const auto rules_for = [](const Feature& change) { return rules_in(check(detection({change}))); };
  EXPECT_THAT(rules_for(floats("image/object/keypoint/x", {NAN, 0.5})), IsEmpty());
  EXPECT_THAT(rules_for(floats("image/object/area", {})), IsEmpty());
  EXPECT_THAT(rules_for(ints("image/object/class/label", {1})),
              ElementsAre("cause label/unequal-lists"));
  EXPECT_THAT(rules_for(texts("image/encoded", {"junk"})), ElementsAre("cause file/corrupt-image"));
  const std::string mask = png_picture({0, 1});
  EXPECT_THAT(rules_for(texts("image/object/mask", {mask, mask})), IsEmpty());
  EXPECT_THAT(rules_for(texts("image/object/mask", {mask, "junk"})),
              ElementsAre("cause label/bad-segmentation"));
}

TEST_F(Records, ARepairMovesCornersAndDropsAnObjectFromEveryList) {
  const std::string swapped = detection({floats("image/object/bbox/xmin", {0.25, 0.5}),
                                         floats("image/object/bbox/xmax", {0.125, 0.75})});
  EXPECT_EQ(repaired(detection() + swapped), detection() + detection());
  EXPECT_EQ(
      repaired(detection() + detection() +
               detection({floats("image/object/bbox/xmin", {NAN, 0.5}),
                          floats("image/object/keypoint/x", {1, 2, 3, 4})})),
      detection() + detection() +
          detection(
              {floats("image/object/bbox/xmin", {0.5}), floats("image/object/bbox/xmax", {0.75}),
               floats("image/object/bbox/ymin", {0.5}), floats("image/object/bbox/ymax", {0.75}),
               ints("image/object/class/label", {2}), floats("image/object/keypoint/x", {3, 4})}));
}

}  // namespace
}  // namespace whynan::testing
