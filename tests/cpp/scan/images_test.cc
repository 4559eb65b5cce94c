#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "formats/image.h"
#include "scan/picture_support.h"
#include "scan_support.h"

namespace whynan::testing {
namespace {

using namespace std::string_literals;
using formats::inspect_image;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

// Each is 2x1, but for the HEIF, whose size is not read.
std::vector<std::pair<ImageFormat, std::string>> small_images() {
  return {
      {ImageFormat::kGif, "GIF89a\2\0\1\0\0\0\0,\0\0\0\0\2\0\1\0\0\2\2\x44\x0a\0"s},
      {ImageFormat::kBmp, "BM\x3e\0\0\0\0\0\0\0\x36\0\0\0\x28\0\0\0\2\0\0\0\1\0\0\0\1\0\x18\0"s +
                              std::string(32, '\0')},
      {ImageFormat::kTiff,
       "II*\0\x08\0\0\0\4\0\0\1\3\0\1\0\0\0\2\0\0\0\1\1\3\0\1\0\0\0\1\0\0\0"
       "\x11\1\4\0\1\0\0\0\x3e\0\0\0\x17\1\4\0\1\0\0\0\2\0\0\0\0\0\0\0xy"s},
      {ImageFormat::kWebp, "RIFF\x12\0\0\0WEBPVP8L\6\0\0\0\x2f\1\0\0\0\0"s},
      {ImageFormat::kHeif, "\0\0\0\14ftypheic\0\0\0\10meta\0\0\0\12mdatxy"s},
  };
}

TEST(Images, EachFormatIsToldByContentAndIsDamagedWhenCutAnywhere) {
  auto images = small_images();
  for (const auto& [format, bytes] : images) {
    if (format != ImageFormat::kHeif) {
      EXPECT_EQ(inspect_image(bytes, false).width, 2);
    }
  }
  images.emplace_back(ImageFormat::kJpeg, jpeg_picture());
  images.emplace_back(ImageFormat::kPng, png_picture({1, 2, 3}));
  for (const auto& [format, bytes] : images) {
    SCOPED_TRACE(name_of(format));
    EXPECT_EQ(inspect_image(bytes, true).format, format);
    EXPECT_EQ(inspect_image(bytes, true).damage, "");
    for (std::size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_NE(inspect_image(bytes.substr(0, size), false).damage, "") << size;
    }
  }
}

TEST(Images, ExifTurnsTheImageAndItsThumbnailDoesNotEndIt) {
  const std::string exif =
      "\xff\xe1\0\x20"
      "Exif\0\0MM\0*\0\0\0\x08\0\1\1\x12\0\3\0\0\0\1\0\6\0\0\xff\xd9"s;
  const std::string bytes = jpeg_picture().insert(2, exif);
  const Image image = inspect_image(bytes + "an appended video", true);
  EXPECT_EQ(image.damage, "");
  EXPECT_EQ(image.orientation, 6);
  EXPECT_EQ(std::pair(image.width, image.height), (std::pair<std::int64_t, std::int64_t>(64, 48)));
  EXPECT_TRUE(inspect_image(bytes.substr(0, bytes.size() - 9), false).is_truncated);
}

TEST(Images, AnyChangedByteOfAPngShowsInAFullDecode) {
  const std::string whole = png_picture({1, 2, 3});
  for (std::size_t i = 0; i + 12 < whole.size(); ++i) {
    std::string bytes = whole;
    bytes[i] ^= 0x10;
    EXPECT_NE(inspect_image(bytes, true).damage, "") << i;
  }
}

TEST(ImageFolders, BrokenFilesAreCauses) {
  for (const std::string& bytes : {""s, "<html>404</html>"s, jpeg_picture().substr(0, 900)}) {
    const Scratch scratch;
    write_file("cats/good.jpg", jpeg_picture());
    write_file("cats/bad.JPG", bytes);
    const ReportData report = check_paths({"cats"});
    ASSERT_THAT(rules_in(report), ElementsAre("cause file/corrupt-image"));
    EXPECT_EQ(report.findings[0].where[0].file, "cats/bad.JPG");
  }
}

TEST(ImageFolders, WhatLoadersTolerateIsAWarning) {
  const Scratch scratch;
  write_file("good.jpg", jpeg_picture());
  write_file("renamed.jpg", png_picture({1, 2}));
  write_file("flat.jpg", jpeg_picture(true));
  write_file("holed.jpg", jpeg_picture().erase(900, 400));
  EXPECT_THAT(rules_in(check_paths({"good.jpg"}, true)), IsEmpty());
  EXPECT_THAT(rules_in(check_paths({"renamed.jpg"})),
              ElementsAre("warning file/mislabelled-image"));
  EXPECT_THAT(rules_in(check_paths({"flat.jpg"})), ElementsAre("warning input/constant-image"));
  EXPECT_THAT(rules_in(check_paths({"holed.jpg"}, true)),
              ElementsAre("warning file/damaged-pixels"));
}

ReportData check_mask(const std::string& settings, const std::string& png) {
  const Scratch scratch;
  write_file("config.yaml", "learning_rate: 0.001\nbatch_size: 8\n" + settings);
  write_file("masks/train/a.png", png);
  return check_paths({"config.yaml", "masks"});
}

TEST(Masks, ValuesAreClassesOrIgnored) {
  const std::string settings = "num_classes: 4\nignore_index: 255\n";
  for (const PngStyle style : {PngStyle{}, PngStyle{.depth = 16}, PngStyle{.has_palette = true},
                               PngStyle{.is_interlaced = true}}) {
    EXPECT_THAT(rules_in(check_mask(settings, png_picture({0, 3, 255}, style))), IsEmpty());
    EXPECT_THAT(rules_in(check_mask(settings, png_picture({0}, style))), IsEmpty());
    const ReportData report = check_mask(settings, png_picture({0, 4, 255}, style));
    ASSERT_THAT(rules_in(report), ElementsAre("cause label/mask-value-out-of-range"));
    EXPECT_THAT(report.findings[0].where[0].note, HasSubstr("the value 4 in 1024 "));
  }
}

TEST(Masks, WhiteDependsOnTheConfig) {
  const std::string binary = png_picture({0, 255});
  const std::string outlined = png_picture({0, 1, 255});
  const auto is_cause = ElementsAre("cause label/mask-value-out-of-range");
  const auto is_warning = ElementsAre("warning label/ambiguous-mask");
  EXPECT_THAT(rules_in(check_mask("num_classes: 2\n", binary)), is_cause);
  EXPECT_THAT(rules_in(check_mask("num_classes: 1\n", binary)), IsEmpty());
  EXPECT_THAT(rules_in(check_mask("num_classes: 2\nignore_index: 255\n", binary)), is_warning);
  EXPECT_THAT(rules_in(check_mask("num_classes: 2\n", outlined)), is_warning);
  EXPECT_THAT(rules_in(check_mask("num_classes: 2\nignore_index: -100\n", outlined)), is_cause);
  EXPECT_THAT(rules_in(check_mask("", outlined)), IsEmpty());
}

TEST(Masks, AReducedZeroLabelShiftsTheIds) {
  for (const std::string key : {"reduce_zero_label", "do_reduce_labels"}) {
    const std::string settings = "num_classes: 3\n" + key + ": true\n";
    EXPECT_THAT(rules_in(check_mask(settings, png_picture({0, 3, 255}))), IsEmpty());
    EXPECT_THAT(rules_in(check_mask(settings, png_picture({0, 4}))),
                ElementsAre("cause label/mask-value-out-of-range"));
  }
}

TEST(Masks, ArePairedWithTheirImages) {
  const Scratch scratch;
  write_file("config.yaml", "lr: 0.001\nimage_dir: images\nmask_dir: masks\n");
  for (const std::string name : {"train/a", "train/b", "val/a"}) {
    write_file("images/" + name + ".jpg", jpeg_picture());
    write_file("masks/" + name + ".png", png_picture({0, 1}));
  }
  write_file("images/test/z.jpg", jpeg_picture());
  EXPECT_THAT(rules_in(check_paths({"config.yaml"})), IsEmpty());
  write_file("images/train/c.jpg", jpeg_picture());
  EXPECT_THAT(rules_in(check_paths({"config.yaml"})), ElementsAre("warning label/missing-mask"));
  std::filesystem::remove("images/train/c.jpg");
  std::filesystem::remove("images/val/a.jpg");
  write_file("images/val/a.gif", small_images().front().second);
  const ReportData report = check_paths({"config.yaml"});
  ASSERT_THAT(rules_in(report), Contains("cause label/wrong-mask-size"));
  EXPECT_EQ(report.findings[0].where[0].file, "masks/val/a.png");
}

}  // namespace
}  // namespace whynan::testing
