#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "formats/example.h"
#include "formats/tfrecord.h"
#include "scan_support.h"

namespace whynan::testing {
namespace {

using namespace std::string_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Floats = std::vector<float>;

constexpr int kRows = 400;

// Values of both signs up to `scale`, with `odd` in each of the `count` rows from 123 on.
Floats column(float scale, float odd = 0, int count = 0) {
  Floats values(kRows);
  for (int row = 0; row < kRows; ++row) values[row] = scale * std::sin(static_cast<float>(row));
  std::fill_n(values.begin() + 123, count, odd);
  return values;
}

std::string npy(const std::string& shape, const Floats& values) {
  const std::string header =
      fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}), }}\n", shape);
  return "\x93NUMPY\1\0"s + static_cast<char>(header.size()) + '\0' + header +
         std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
}

class StoredOutliers : public ::testing::Test {
 protected:
  static std::vector<std::string> rules_for(const std::string& name, const std::string& bytes) {
    write_file(name, bytes);
    return rules_in(check_paths({name}));
  }

  // The findings for a table with `middle` between two sound columns, in three formats.
  static std::vector<std::string> rules_in_each_format(const Floats& middle) {
    struct : io::Sink {
      void write(std::string_view more) override { bytes += more; }
      void finish() override {}
      std::string bytes;
    } records;
    const Floats sound = column(3);
    std::string csv = "a,b,c\n";
    Floats cells;
    for (int row = 0; row < kRows; ++row) {
      csv += fmt::format("{0},{1},{0}\n", sound[row], middle[row]);
      cells.insert(cells.end(), {sound[row], middle[row], sound[row]});
      const formats::Feature feature{
          .key = "b", .type = formats::Feature::Type::kFloat, .floats = {middle[row]}};
      formats::write_record(formats::serialise({{feature}}), records);
    }
    std::vector<std::string> all;
    for (const auto& found : {rules_for("t.csv", csv), rules_for("t.npy", npy("400, 3", cells)),
                              rules_for("t.tfrecord", records.bytes)}) {
      all.insert(all.end(), found.begin(), found.end());
    }
    return all;
  }

 private:
  Scratch scratch_;
};

TEST_F(StoredOutliers, AreFoundInEveryFormat) {
  Floats narrow = column(10);
  for (float& value : narrow) value += 50;
  narrow[123] = 2e4F;
  for (const Floats& values :
       {column(3, 2e4F, 1), column(3, -2e4F, 1), column(3, 3e5F, 30), column(3, 1.7e9F, 1),
        column(5e4F, 7e7F, 2), column(3, 2e30F, 250), narrow}) {
    EXPECT_THAT(rules_in_each_format(values),
                ElementsAre("cause input/absurd-cell", "cause input/absurd-element",
                            "cause input/absurd-feature"))
        << values[123];
  }
  EXPECT_THAT(check_paths({"t.npy"}).findings.at(0).message, HasSubstr("20000 at [123, 1]"));
}

TEST_F(StoredOutliers, LookAlikesPassInEveryFormat) {
  Floats long_tail = column(1);
  for (int row = 0; row < 12; ++row) long_tail[row] = std::pow(5.1F, static_cast<float>(row));
  Floats flags(kRows, 0);
  std::fill_n(flags.begin(), 200, -1);
  flags[300] = 2.5e4F;
  for (const Floats& values : {column(3, 5e3F, 1), column(100, 2e4F, 1), column(3, 2e4F, 100),
                               column(1e12F), long_tail, flags}) {
    EXPECT_THAT(rules_in_each_format(values), IsEmpty()) << values[0] << ", " << values[123];
  }
}

TEST_F(StoredOutliers, AFeatureThatIsLargeInEverySampleIsNoCause) {
  Floats values = column(3);
  for (int at = 7; at < kRows; at += 20) values[at] = 2e4F;
  EXPECT_THAT(rules_for("x.npy", npy("10, 2, 20", values)),
              ElementsAre("warning input/absurd-element"));
  EXPECT_THAT(rules_for("x.npy", npy("10, 2, 20", column(3, 2e4F, 1))),
              ElementsAre("cause input/absurd-element"));
}

}  // namespace
}  // namespace whynan::testing
