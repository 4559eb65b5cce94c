#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "finding/tally.h"
#include "io/compression.h"
#include "io/paths.h"
#include "io/read_error.h"
#include "io/text.h"
#include "report/json.h"
#include "rules/catalog.h"
#include "scan_support.h"

namespace whynan::io {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using testing::Scratch;
using testing::write_file;

struct Collector : Sink {
  void write(std::string_view more) override { bytes += more; }
  void finish() override {}
  std::string bytes;
};

std::string packed(std::string_view bytes, Compression compression) {
  Collector collector;
  const SinkPtr sink = compressed(collector, compression);
  sink->write(bytes);
  sink->finish();
  return collector.bytes;
}

std::string long_text() {
  std::string text;
  for (int i = 0; i < 30000; ++i) text += std::to_string(i) + ",é😀\r\n";
  return text;
}

TEST(Compression, IsToldByContentAndUndone) {
  const std::string text = long_text();
  for (const Compression compression : {Compression::kGzip, Compression::kZlib}) {
    const std::string bytes = packed(text, compression);
    EXPECT_EQ(compression_of(bytes), compression);
    EXPECT_EQ(read_all(*decompressed(open_memory(bytes), compression)), text);
    const std::string joined = bytes + bytes;
    EXPECT_EQ(read_all(*decompressed(open_memory(joined), compression)), text + text);
  }
  EXPECT_EQ(compression_of("x^2,y,z\n1,2,3\n4,5,6\n7,8,9\n"), Compression::kNone);
}

TEST(Compression, AStreamThatIsCutShortIsNeverTakenForWhole) {
  const std::string bytes = packed(long_text(), Compression::kGzip);
  for (const std::size_t missing : {1, 4, 9, 1000}) {
    const std::string_view cut = std::string_view(bytes).substr(0, bytes.size() - missing);
    EXPECT_THROW(read_all(*decompressed(open_memory(cut), Compression::kGzip)), ReadError);
  }
}

TEST(Text, EveryEncodingGoesThereAndBack) {
  const std::string text = long_text();
  for (const Encoding encoding : {Encoding::kBytes, Encoding::kMarkedUtf8, Encoding::kUtf16Le,
                                  Encoding::kUtf16Be, Encoding::kUtf32Le, Encoding::kUtf32Be}) {
    Collector collector;
    const SinkPtr sink = encoded(collector, encoding);
    for (std::size_t i = 0; i < text.size(); i += 7) sink->write(text.substr(i, 7));
    EXPECT_EQ(encoding_of(collector.bytes), encoding);
    EXPECT_EQ(read_all(*decoded(open_memory(collector.bytes), encoding)), text);
  }
  EXPECT_FALSE(encoding_of(std::string("\x93NUMPY\x01\0v\0\0\0\x01\x02", 14)));
}

TEST(Text, NoEncodingIsGuessed) {
  EXPECT_FALSE(encoding_of(std::string("l\0o\0s\0s\0", 8)));
  EXPECT_EQ(encoding_of("\xf6\xe5\xed\xe0"), Encoding::kBytes);
  EXPECT_EQ(from_code_page("\xf6\xe5\xed\xe0", "windows-1251"), "цена");
}

TEST(Text, HalfASurrogatePairCostsOneCharacter) {
  EXPECT_EQ(decode_head(std::string("\xff\xfex\0\0\xd8y\0\0\xdcz\0", 12), Encoding::kUtf16Le),
            "x\uFFFDy\uFFFDz");
}

TEST(Text, LinesKeepTheirEndings) {
  const std::string text = std::string(65535, 'a') + "\r\nb\rc\n\nd";
  LineReader reader(open_memory(text));
  std::vector<std::string> endings;
  std::string joined;
  while (const auto line = reader.next()) {
    endings.emplace_back(line->ending);
    joined.append(line->text).append(line->ending);
  }
  EXPECT_THAT(endings, ElementsAre("\r\n", "\r", "\n", "\n", ""));
  EXPECT_EQ(joined, text);
}

TEST(Paths, ShardsAreExpandedAndMissed) {
  const Scratch scratch;
  write_file("a-00000-of-00003", "");
  write_file("a-00002-of-00003", "");
  for (const char* pattern : {"a@3", "a-*-of-00003"}) {
    EXPECT_THAT(expand(pattern).found, ElementsAre("a-00000-of-00003", "a-00002-of-00003"));
    EXPECT_THAT(expand(pattern).missing, ElementsAre("a-00001-of-00003"));
  }
  EXPECT_THAT(expand("a-00000-of-00003").missing, IsEmpty());
}

TEST(Paths, AWalkLeavesHiddenFilesAndCircles) {
  const Scratch scratch;
  write_file("data/deep/b", "");
  write_file("data/.git/c", "");
  fs::create_directory_symlink("..", "data/deep/up");
  EXPECT_THAT(walk("data", [](const auto&, const auto& why) { ADD_FAILURE() << why; }),
              ElementsAre("data/deep/b"));
}

TEST(Tally, GivesTheSameInAnyOrderAndSplit) {
  std::vector<int> records(200);
  for (int i = 0; i < 200; ++i) records[i] = i;
  std::seed_seq seed{1};
  std::mt19937 random(seed);
  std::string first;
  for (int round = 0; round < 8; ++round) {
    std::ranges::shuffle(records, random);
    std::vector<Tally> parts(1 + round);
    for (const int record : records) {
      parts[random() % parts.size()].add({.rule = rules::rule_with_id("label/x"),
                                          .message = std::to_string(record),
                                          .where = {{.file = "a", .record = record}}});
    }
    Tally whole;
    for (const Tally& part : parts) whole.merge(part);
    const std::vector<Finding> findings = whole.findings();
    ASSERT_EQ(findings.size(), 1);
    EXPECT_EQ(findings[0].message, "0");
    EXPECT_EQ(findings[0].where.size(), Tally::kPlaces);
    EXPECT_EQ(std::get<std::int64_t>(findings[0].facts.back().second), 200);
    if (round == 0) first = report::to_json({.findings = findings});
    EXPECT_EQ(report::to_json({.findings = findings}), first);
  }
}

}  // namespace
}  // namespace whynan::io
