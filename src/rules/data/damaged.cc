#include "rules/data/damaged.h"

#include <utility>

#include "rules/catalog.h"

namespace whynan::rules {
namespace {

Finding describe(const Rule& rule, Place place, std::string message) {
  return {.rule = &rule,
          .confidence = Confidence::kProven,
          .message = std::move(message),
          .where = {std::move(place)},
          .fixes = {{"Copy or write the file again."}}};
}

}  // namespace

Finding corrupt_file(Place place, const std::string& why) {
  place.note = why;
  const std::string message = place.file + " is corrupt: " + why;
  Finding finding = describe(kCorruptFile, std::move(place), message);
  if (finding.where.front().line) finding.fixes = {{"Correct that line, or write the file again."}};
  return finding;
}

Finding truncated_file(Place place, const std::string& why) {
  place.note = why;
  const std::string message = place.file + " is cut short: " + why;
  return describe(kTruncatedFile, std::move(place), message);
}

Finding missing_shard(const std::string& file) {
  return describe(kMissingFile, {.file = file}, "the shard " + file + " is not there");
}

const Rule kCorruptFile{
    .id = "file/corrupt",
    .summary = "a file breaks the rules of its format",
    .lies_in = LiesIn::kFile,
    .ends_reading = true,
    .explanation = R"(
A checksum is wrong, or the text does not parse. The framework stops when it
reaches the place, often without naming the file. A bad disk, a transfer in text
mode, two writers at once and an edit by hand are the usual reasons.

To confirm it, read the file from start to end with the framework, or compare
its checksum with that of the source.

Copy or write it again. --fix keeps the intact records of a TFRecord.
)",
};

const Rule kTruncatedFile{
    .id = "file/truncated",
    .summary = "a file ends in the middle",
    .lies_in = LiesIn::kFile,
    .ends_reading = true,
    .explanation = R"(
A copy was interrupted, the disk filled up, or the writer was not closed. The
start is fine, so training runs until it reaches the end of this file.

To confirm it, compare the file's size with that of the source.

Copy or write it again. --fix keeps the whole records of a TFRecord.
)",
};

const Rule kMissingFile{
    .id = "file/missing",
    .summary = "a shard of a set is not there",
    .lies_in = LiesIn::kFile,
    .explanation = R"(
The names of the other shards, such as train-00000-of-00004, say how many there
should be. A glob quietly matches fewer, so that part of the data is never seen.

To confirm it, list the folder.

Copy or write the shard again.
)",
};

}  // namespace whynan::rules
