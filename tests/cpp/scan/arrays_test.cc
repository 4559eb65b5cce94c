#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "formats/pickle.h"
#include "formats/zip_writer.h"
#include "io/read_error.h"
#include "numeric/element.h"
#include "scan_support.h"

namespace whynan::testing {
namespace {

using namespace std::string_literals;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Floats = std::vector<float>;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

template <typename T>
std::string raw(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// From 1 to 2, with some values put in.
Floats data(int count, const std::vector<std::pair<int, float>>& changes = {}) {
  Floats values(count);
  for (int at = 0; at < count; ++at) values[at] = 1 + static_cast<float>(at % 17) / 16;
  for (const auto& [at, value] : changes) values[at] = value;
  return values;
}

std::string npy(const std::string& shape, const std::string& bytes,
                const std::string& descr = "'<f4'", const std::string& fortran = "False") {
  const std::string header =
      fmt::format("{{'descr': {}, 'fortran_order': {}, 'shape': ({}), }}\n", descr, fortran, shape);
  return "\x93NUMPY\1\0"s + static_cast<char>(header.size()) + '\0' + header + bytes;
}

void write_zip(const std::string& path,
               const std::vector<std::pair<std::string, std::string>>& members,
               bool is_deflated = true) {
  const io::SinkPtr file = io::create_file(path);
  formats::ZipWriter writer(*file);
  for (const auto& member : members) {
    writer.add(member.first, is_deflated, [&](io::Sink& sink) { sink.write(member.second); });
  }
  writer.finish();
  file->finish();
}

// {"x": a float tensor with this offset, shape and strides, in storage "0"}
std::string torch_pickle(char offset, char rows, char columns, char row_step, char column_step) {
  return "\x80\2}U\1xctorch._utils\n_rebuild_tensor_v2\n((U\7storagectorch\nFloatStorage\n"
         "U\0010U\3cpuK\x18tQ"s +
         fmt::format("K{}K{}K{}\x86K{}K{}\x86\x89tRs.", offset, rows, columns, row_step,
                     column_step);
}

std::string legacy_torch(const std::string& pickle, const Floats& storage) {
  return "\x80\2\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\2M\xe9\3.\x80\2}."s + pickle +
         "\x80\2]U\0010a." + raw<std::int64_t>({std::ssize(storage)}) + raw(storage);
}

class Arrays : public ::testing::Test {
 protected:
  static ReportData check_file(const std::string& name, const std::string& bytes) {
    write_file(name, bytes);
    return check_paths({name});
  }
  static std::vector<std::string> rules_for(const std::string& shape, const Floats& values,
                                            const std::string& name = "x.npy") {
    return rules_in(check_file(name, npy(shape, raw(values))));
  }
  static std::string message_of(const ReportData& report) { return report.findings.at(0).message; }

 private:
  Scratch scratch_;
};

TEST_F(Arrays, NanIsNamedBySampleAndPositionBeyondTheFirstPiece) {
  const ReportData report =
      check_file("x.npy", npy("3000, 5, 7", raw(data(105000, {{70009, kNan}}))));
  EXPECT_THAT(rules_in(report), ElementsAre("cause input/non-finite-element"));
  EXPECT_EQ(message_of(report), "sample 2000 of x.npy holds NaN at [2000, 1, 2]");
  EXPECT_EQ(report.findings.at(0).where.at(0).sample, SampleId(2000));
}

TEST_F(Arrays, OrderOfBytesAndAxesAndFieldsAreHonoured) {
  EXPECT_THAT(
      message_of(check_file("f.npy", npy("20, 3", raw(data(60, {{27, kNan}})), "'<f4'", "True"))),
      HasSubstr("[7, 1]"));
  EXPECT_THAT(message_of(check_file("b.npy", npy("2,", "\x3c\0\x7c\0"s, "'>f2'"))),
              HasSubstr("inf at [1]"));
  EXPECT_THAT(message_of(check_file("c.npy", npy("3,", raw(data(6, {{3, kNan}})), "'<c8'"))),
              HasSubstr("NaN at [1]"));
  // The NaN bits in the text field are no number.
  EXPECT_EQ(message_of(check_file("r.npy", npy("6,", raw(data(18, {{0, kNan}, {14, kNan}})),
                                               "[('tag', '|S4'), ('v', '<f4', (2,))]"))),
            "sample 4 of `v` holds NaN at [4, 1]");
}

TEST_F(Arrays, MinusInfinityIsFineInMasksAndLogProbabilitiesOnly) {
  EXPECT_THAT(rules_for("2, 2", {0, -kInf, 0, 0}), IsEmpty());
  EXPECT_THAT(rules_for("2, 2", {0, kLowest, 0, 0}), IsEmpty());
  EXPECT_THAT(rules_for("1, 3", {std::log(0.25F), -kInf, std::log(0.75F)}), IsEmpty());
  EXPECT_THAT(rules_for("", {kInf}), IsEmpty());
  EXPECT_THAT(rules_for("1, 3", {-20, -kInf, -35}), ElementsAre("cause input/non-finite-element"));
}

TEST_F(Arrays, ACodeCountsOnlyFarOutsideItsColumn) {
  const auto sentinel = ElementsAre("cause input/sentinel-element");
  EXPECT_THAT(rules_for("40,", data(40, {{3, -9999}})), sentinel);
  EXPECT_THAT(rules_for("40,", data(40, {{3, kLowest}})), sentinel);
  EXPECT_THAT(rules_for("40,", data(40, {{3, 9.96921e36F}})), sentinel);
  EXPECT_THAT(rules_for("20, 2", data(40, {{3, -9999}, {4, -8000}})), sentinel);
  EXPECT_THAT(rules_for("20, 2", data(40, {{3, -9999}, {5, -8000}})), IsEmpty());
}

TEST_F(Arrays, AbsurdValuesAreToldFromTimestamps) {
  EXPECT_THAT(rules_for("40,", data(40, {{3, 4e12F * 9}})),
              ElementsAre("cause input/absurd-element"));
  EXPECT_THAT(rules_for("40,", data(40, {{3, 3e5F}})), ElementsAre("cause input/absurd-element"));
  EXPECT_THAT(rules_for("40,", Floats(40, 2e30F)), ElementsAre("warning input/absurd-element"));
  EXPECT_THAT(rules_for("40,", data(40, {{3, 1.7e9F}})), IsEmpty());
  EXPECT_THAT(rules_for("40,", Floats(40, 1.7e18F)), IsEmpty());
}

TEST_F(Arrays, AConstantImageIsAWarningAndAnEmptyMaskIsNot) {
  Floats images = data(10 * 64);
  std::fill(images.begin() + 192, images.begin() + 256, 0);
  EXPECT_THAT(rules_for("10, 8, 8", images), ElementsAre("warning input/constant-sample"));
  EXPECT_THAT(rules_for("10, 8, 8", images, "masks.npy"), IsEmpty());
}

TEST_F(Arrays, AReducedZeroLabelShiftsTheIdsOfMasks) {
  write_file("train.yaml", "num_classes: 3\nreduce_zero_label: true\nlearning_rate: 0.01\n");
  write_file("mask.npy", npy("2, 2", raw<std::int32_t>({0, 1, 3, 255}), "'<i4'"));
  EXPECT_THAT(rules_in(check_paths({"train.yaml", "mask.npy"})), IsEmpty());
  write_file("mask.npy", npy("2, 2", raw<std::int32_t>({0, 1, 4, 255}), "'<i4'"));
  EXPECT_THAT(rules_in(check_paths({"train.yaml", "mask.npy"})),
              ElementsAre("cause label/element-out-of-range"));
}

TEST_F(Arrays, LabelsAreHeldAgainstTheConfig) {
  write_file("train.yaml",
             "num_classes: 3\nignore_index: 255\nlearning_rate: 0.01\nbatch_size: 4\n");
  write_file("labels.npy", npy("6,", raw<std::int32_t>({0, 1, 2, -100, 255, 1}), "'<i4'"));
  EXPECT_THAT(rules_in(check_paths({"train.yaml", "labels.npy"})), IsEmpty());
  write_file("labels.npy", npy("6,", raw<std::int32_t>({0, 1, 2, -100, 3, 1}), "'<i4'"));
  const ReportData report = check_paths({"train.yaml", "labels.npy"});
  EXPECT_THAT(rules_in(report), ElementsAre("cause label/element-out-of-range"));
  EXPECT_THAT(message_of(report), HasSubstr("sample 4 of labels.npy holds 3"));
}

TEST_F(Arrays, LengthsAreComparedWithinOneSplit) {
  const std::string x = npy("40, 2", raw(data(80))), y = npy("39,", raw(data(39)));
  write_zip("bad.npz", {{"x_train.npy", x}, {"y_train.npy", y}});
  write_zip("good.npz", {{"x_train.npy", x}, {"y_test.npy", y}});
  EXPECT_THAT(rules_in(check_paths({"bad.npz"})), ElementsAre("warning input/unequal-arrays"));
  EXPECT_THAT(rules_in(check_paths({"good.npz"})), IsEmpty());
}

TEST_F(Arrays, ManyFilesWithOneDefectAreOneFinding) {
  for (int tile = 0; tile < 50; ++tile) {
    write_file(fmt::format("tiles/t{:02}.npy", tile), npy("8, 9", raw(data(72, {{tile, kNan}}))));
  }
  const ReportData report = check_paths({"tiles"});
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(report.findings[0].where.at(0).sample, SampleId("t00.npy"));
  EXPECT_THAT(report.findings[0].facts,
              ::testing::Contains(std::pair("count"s, Fact(std::int64_t{50}))));
}

TEST_F(Arrays, ATensorIsItsViewAndNotItsStorage) {
  const Floats storage = data(24, {{7, kNan}});
  const auto check_view = [&](const std::string& pickle) {
    return check_file("x.pt", legacy_torch(pickle, storage));
  };
  EXPECT_EQ(verdict_of(check_view(torch_pickle(0, 6, 3, 4, 1))), Verdict::kHealthy);
  EXPECT_THAT(message_of(check_view(torch_pickle(1, 6, 3, 4, 1))), HasSubstr("NaN at [1, 2]"));
  EXPECT_THAT(message_of(check_view(torch_pickle(0, 4, 6, 1, 4))), HasSubstr("NaN at [3, 1]"));
  EXPECT_THAT(rules_in(check_view(torch_pickle(2, 6, 3, 4, 1))), ElementsAre("cause file/corrupt"));
}

TEST_F(Arrays, EveryFormatCutShortIsTruncatedAndDamageIsSurvived) {
  const std::string array = npy("6, 4", raw(data(24))), pickle = torch_pickle(0, 6, 4, 4, 1);
  write_zip("whole.npz", {{"x.npy", array}});
  write_zip("whole.pt", {{"a/data.pkl", pickle}, {"a/data/0", raw(data(24))}}, false);
  const std::pair<std::string, std::string> files[] = {{"x.npy", array},
                                                       {"x.npz", read_file("whole.npz")},
                                                       {"x.pt", read_file("whole.pt")},
                                                       {"old.pt", legacy_torch(pickle, data(24))},
                                                       {"x.pkl", "\x80\2](K\1K\2U\3abce."}};
  for (const auto& [name, bytes] : files) {
    EXPECT_EQ(verdict_of(check_file(name, bytes)), Verdict::kHealthy) << name;
    for (std::size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_THAT(rules_in(check_file(name, bytes.substr(0, size))),
                  ElementsAre("cause file/truncated"))
          << name << " at " << size;
      std::string damaged = bytes;
      damaged[size] = static_cast<char>(~damaged[size]);
      EXPECT_NO_THROW(check_file(name, damaged));
    }
  }
}

TEST_F(Arrays, LyingShapesAndWrongChecksumsAreErrors) {
  EXPECT_THAT(rules_for("99999999999, 99999999999", {}), ElementsAre("cause file/corrupt"));
  EXPECT_THAT(rules_for("99999999999,", {}), ElementsAre("cause file/truncated"));
  write_zip("x.npz", {{"x.npy", npy("4,", "AAAAAAAAAAAAAAAA")}}, false);
  std::string bytes = read_file("x.npz");
  bytes[bytes.find("AAAA")] = 'B';
  EXPECT_THAT(message_of(check_file("x.npz", bytes)),
              AllOf(HasSubstr("`x`"), HasSubstr("checksum")));
}

TEST_F(Arrays, APickleIsBoundedInDepthAndMemory) {
  EXPECT_EQ(verdict_of(check_file("cycle.pkl", "\x80\2]q\1h\1a.")), Verdict::kHealthy);
  EXPECT_EQ(verdict_of(check_file("deep.pkl", "\x80\2N" + std::string(100000, '\x85') + ".")),
            Verdict::kIncomplete);
  const std::string lists = std::string(1000, ']') + ".";
  const io::SourcePtr source = io::open_memory(lists);
  formats::ByteCursor cursor(*source);
  EXPECT_THROW(formats::Unpickler(10000).read(cursor), io::ReadError);
}

TEST_F(Arrays, Hdf5IsListedAsNotChecked) {
  const ReportData report = check_file("x.h5", "\x89HDF\r\n\x1a\n" + std::string(100, '\0'));
  EXPECT_EQ(verdict_of(report), Verdict::kIncomplete);
  EXPECT_THAT(report.skipped.at(0).why, HasSubstr("h5py"));
}

TEST_F(Arrays, ImputingFillsByColumnAndLeavesTheRest) {
  Floats table, mended;
  for (int row = 0; row < 20; ++row) table.insert(table.end(), {5, row < 4 ? 10.0F : 70.0F});
  mended = table;
  table[6] = kNan;
  table[15] = -9999;
  write_file("in/x.npy", npy("20, 2", raw(table)));
  write_zip("in/x.npz",
            {{"x.npy", read_file("in/x.npy")}, {"b.npy", npy("2,", raw<float>({0, -kInf}))}});
  EXPECT_THAT(fix_paths({"in"}, "out", repair::Imputation::kMedian),
              HasSubstr("replaced -9999 at [7, 1] with 70"));
  EXPECT_EQ(read_file("out/x.npy"), npy("20, 2", raw(mended)));
  EXPECT_EQ(verdict_of(check_paths({"out/x.npy", "out/x.npz"})), Verdict::kHealthy);
  fix_paths({"in"}, "same");
  EXPECT_EQ(read_file("same/x.npz"), read_file("in/x.npz"));
}

TEST(Element, IsStoredAsTheNearestValueOfItsType) {
  const auto stored = [](double value, DType dtype) {
    char bytes[8]{};
    store_element(value, dtype, bytes);
    return load_element(bytes, dtype);
  };
  EXPECT_EQ(stored(-2049.5, DType::kF16), -2050);
  EXPECT_EQ(stored(1e9, DType::kF16), 65504);
  EXPECT_EQ(stored(257.5, DType::kBF16), 258);
  EXPECT_EQ(stored(2.6, DType::kI16), 3);
  EXPECT_EQ(stored(300, DType::kU8), 255);
}

}  // namespace
}  // namespace whynan::testing
