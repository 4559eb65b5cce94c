#include "rules/data/compressed_records.h"

#include <fmt/format.h>

#include "rules/catalog.h"

namespace whynan::rules {

std::optional<Finding> check_compressed_records(const std::string& file, bool is_gzip,
                                                Trainer trainer) {
  if (trainer != Trainer::kObjectDetectionApi && trainer != Trainer::kTao) return {};
  const std::string method = is_gzip ? "gzip" : "zlib";
  return Finding{
      .rule = &kCompressedRecords,
      .message = fmt::format("the records are compressed with {}, but {} reads only plain ones",
                             method, trainer == Trainer::kTao ? "TAO" : "the Object Detection API"),
      .where = {{.file = file, .note = "TensorFlow reports \"corrupted record at 0\""}},
      .facts = {{"compression", method}},
      .fixes = {{fmt::format("Decompress each file (`{} < FILE > PLAIN`), or write the records "
                             "again without a compression option.",
                             is_gzip ? "gzip -d" : "pigz -dz")}}};
}

const Rule kCompressedRecords{
    .id = "file/compressed-records",
    .summary = "records are compressed, and their reader expects plain ones",
    .lies_in = LiesIn::kFile,
    .explanation = R"(
A TFRecord file does not say that it is compressed: its reader must be told.
The Object Detection API and TAO never are, so they take the first compressed
bytes for a length, and stop with "corrupted record at 0". The data is intact.

To confirm it, run `file` on it, or read it with
tf.data.TFRecordDataset(path, compression_type="GZIP"), or "ZLIB".

Decompress the files, or write them again without TFRecordOptions. `--fix` keeps
the compression of each file, so it does not mend this.
)",
};

}  // namespace whynan::rules
