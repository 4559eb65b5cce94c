#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "formats/class_mask.h"
#include "formats/example_sample.h"
#include "formats/image.h"
#include "formats/tfrecord.h"
#include "rules/data/compressed_records.h"
#include "rules/data/features.h"
#include "rules/data/mask_values.h"
#include "rules/data/pixels.h"
#include "rules/wording.h"
#include "scan/reader.h"

namespace whynan::scan {
namespace {

using namespace std::string_view_literals;
using formats::Example;
using formats::Feature;
using formats::Record;

bool remove_shard_suffix(std::string& name) {
  constexpr std::string_view kDigits = "0123456789";
  const std::size_t total = name.find_last_not_of(kDigits) + 1;
  if (total == name.size() || !name.substr(0, total).ends_with("-of-")) return false;
  name.resize(total - 4);
  name.resize(name.find_last_not_of(kDigits) + 1);
  if (name.ends_with('-')) name.pop_back();
  return true;
}

// `train.tfrecord.gz`, `train.record-00000-of-00004` and `train-00000-of-00004`, but not a
// checkpoint's `model.data-00000-of-00001`.
bool is_named_like_records(const std::filesystem::path& path) {
  constexpr std::array kExtensions{".tfrecord"sv, ".tfrecords"sv, ".tfrec"sv, ".record"sv,
                                   ".records"sv};
  std::string name = io::lower_case(path.filename().string());
  if (name.ends_with(".gz")) name.resize(name.size() - 3);
  if (remove_shard_suffix(name) && name.find('.') == std::string::npos) return true;
  return std::ranges::any_of(kExtensions, [&](auto ending) { return name.ends_with(ending); });
}

bool holds_records(const Input& input) {
  // TensorBoard's event files have the same framing, but are no dataset.
  if (input.path.filename().string().find("tfevents") != std::string::npos) return false;
  if (formats::starts_with_record(input.head)) return true;
  // Text can be sharded too.
  const bool is_sharded_text = !input.text.empty() && !input.path.has_extension();
  return is_named_like_records(input.path) && !is_sharded_text;
}

formats::RecordReader records_of(const Input& input) {
  return formats::RecordReader(input.open(), input.compression != io::Compression::kNone);
}

// What can be judged only once the whole file has been seen.
struct Survey {
  // Keys can differ from record to record.
  static constexpr std::size_t kMostKeys = 10'000;

  std::map<std::string, FeatureProfile, std::less<>> profiles{};
  bool has_more_keys = false;
  std::int64_t examples = 0;
  std::int64_t others = 0;

  void add(const Record& record, const std::optional<Example>& example);
  // Records may hold any bytes, but a reader that parses Examples stops at one that does not.
  bool needs_examples(const Input& input) const {
    return examples > others || formats::reads_records(input.expected->trainer);
  }
};

// The features whose numbers no rule for samples looks at.
template <typename Visit>
void for_each_numeric(const Example& example, Visit visit) {
  const bool has_boxes = example.find("image/object/bbox/xmin") != nullptr;
  for (const auto* features : {&example.features, &example.sequences}) {
    for (const Feature& feature : *features) {
      if (feature.floats.empty() && feature.ints.empty()) continue;
      if (!has_boxes || !formats::is_sample_key(feature.key)) visit(feature);
    }
  }
}

void Survey::add(const Record& record, const std::optional<Example>& example) {
  ++(example ? examples : others);
  if (!example) return;
  for_each_numeric(*example, [&](const Feature& feature) {
    auto found = profiles.find(feature.key);
    if (found == profiles.end()) {
      has_more_keys = profiles.size() >= kMostKeys;
      if (has_more_keys) return;
      found = profiles.try_emplace(std::string(feature.key)).first;
    }
    found->second.add(record.index, feature.floats);
    found->second.add(record.index, feature.ints);
  });
}

Place place_of(const Input& input, const Record& record, std::string_view key = {}) {
  return {.file = input.name, .record = record.index, .field = io::as_utf8(key)};
}

io::ReadError not_an_example(const Record& record) {
  return {io::ReadError::Kind::kCorrupt,
          fmt::format("record {}, at byte {}, is not an Example", record.index, record.offset),
          std::nullopt, record.index};
}

void add(std::optional<Finding> finding, Results& results, const std::string& sort = {}) {
  if (finding) results.findings.add(std::move(*finding), sort);
}

void check_class_mask(const Input& input, const Record& record, const Example& example,
                      Results& results) {
  const Feature* feature = example.find(formats::kClassMaskKey);
  if (!feature || feature->bytes.empty() || !input.expected->num_classes) return;
  Image image = formats::inspect_image_header(feature->bytes.front());
  if (const auto mask = formats::read_class_mask(feature->bytes.front(), image)) {
    add(rules::check_mask_values(*mask, *input.expected, place_of(input, record, feature->key)),
        results);
  }
}

bool is_for_training(const Input& input) {
  if (input.purpose != Purpose::kUnknown) return input.purpose == Purpose::kTraining;
  return io::lower_case(input.path.filename().string()).find("train") != std::string::npos;
}

void check_instance_masks(const Input& input, const Record& record, const Example& example,
                          const Sample& sample, Results& results) {
  const auto& setting = input.expected->instance_masks;
  if (!setting || sample.boxes.empty()) return;
  const Feature* masks = example.find("image/object/mask");
  if ((masks && !(masks->bytes.empty() && masks->floats.empty())) || !is_for_training(input))
    return;
  add(rules::record_without_masks(*setting, place_of(input, record)), results);
}

void check_example(const Input& input, const Record& record, const Example& example,
                   formats::SampleReader& samples, Results& results) {
  for_each_numeric(example, [&](const Feature& feature) {
    if (feature.floats.empty()) return;
    const Place place = place_of(input, record, feature.key);
    add(rules::check_finite(feature.floats, place), results, place.field);
  });
  check_class_mask(input, record, example, results);
  std::optional<Sample> sample = samples.read(example);
  if (!sample) return;
  sample->record = record.index;
  if (sample->image) add(rules::check_pixels(*sample->image, place_of(input, record)), results);
  check_instance_masks(input, record, example, *sample, results);
  check_sample(input, *sample, results);
}

struct Batch {
  formats::RecordBatch read;
  std::vector<std::optional<Example>> examples;
  Results results;
};

void check_batch(const Input& input, formats::SampleReader& samples, Batch& batch) {
  batch.examples.clear();
  batch.results.items = std::ssize(batch.read.records);
  for (Record& record : batch.read.records) {
    formats::verify(record);
    std::optional<Example>& example = batch.examples.emplace_back();
    if (record.damage) {
      add_error(input, *record.damage, batch.results);
      continue;
    }
    example = formats::parse_example(record.data);
    if (example) check_example(input, record, *example, samples, batch.results);
  }
}

void scan_records(const Input& input, Results& results) {
  const Trainer trainer = input.expected->trainer;
  if (input.compression != io::Compression::kNone) {
    const bool is_gzip = input.compression == io::Compression::kGzip;
    add(rules::check_compressed_records(input.name, is_gzip, trainer), results);
  }
  Survey survey;
  Results unless_other_data;
  formats::RecordReader reader = records_of(input);
  // Each later batch starts from what the first has shown about the file's images.
  formats::SampleReader samples(trainer, input.is_deep);
  const auto take = [&](Batch& batch) { return reader.next_batch(batch.read); };
  const auto hand_in = [&](Batch& batch) {
    results.absorb(batch.results);
    for (std::size_t at = 0; at < batch.examples.size(); ++at) {
      const Record& record = batch.read.records[at];
      if (record.damage) continue;
      survey.add(record, batch.examples[at]);
      if (!batch.examples[at]) add_error(input, not_an_example(record), unless_other_data);
    }
  };
  if (Batch first; take(first)) {
    check_batch(input, samples, first);
    hand_in(first);
  }
  const auto work = [&](Batch& batch) {
    formats::SampleReader own = samples;
    check_batch(input, own, batch);
  };
  io::relay<Batch>(input.idle_cores, take, work, hand_in);

  for (const auto& [key, profile] : survey.profiles) {
    rules::check_magnitudes(profile, {.file = input.name, .field = io::as_utf8(key)},
                            results.findings);
  }
  if (survey.needs_examples(input)) {
    results.findings.merge(std::move(unless_other_data.findings));
  } else if (survey.others > 0) {
    results.skipped.push_back({"the contents of the records in " + input.name,
                               "their checksums hold, but they are not Examples", true});
  }
  if (survey.has_more_keys) {
    results.skipped.push_back({"the magnitudes of some features in " + input.name,
                               fmt::format("it has over {} keys", Survey::kMostKeys), true});
  }
}

class Mender {
 public:
  Mender(const Input& input, const Repairing& repairing)
      : input_(input), repairing_(repairing), samples_(input.expected->trainer, input.is_deep) {
    Survey survey;
    formats::RecordReader reader = records_of(input);
    while (const std::optional<Record> record = reader.next()) {
      if (!record->damage) survey.add(*record, formats::parse_example(record->data));
    }
    needs_examples_ = survey.needs_examples(input);
    for (const auto& [key, profile] : survey.profiles) {
      harmful_[key] = rules::harmful_values(profile);
    }
  }

  // The data to write in its place. None if it is dropped.
  std::optional<std::string> mend(const Record& record) {
    if (record.damage) return drop(record, record.damage->what());
    std::optional<Example> example = formats::parse_example(record.data);
    if (!example && needs_examples_) return drop(record, "it is not an Example");
    if (!example) return std::string(record.data);
    if (const std::string harm = harm_in(*example); !harm.empty()) return drop(record, harm);

    const bool has_new_id =
        input_.expected->trainer == Trainer::kTao && formats::clear_text_source_id(*example);
    if (has_new_id) log(record, "emptied `image/source_id`, which was no number");
    std::optional<Sample> sample = samples_.read(*example);
    if (!sample) return has_new_id ? formats::serialise(*example) : std::string(record.data);
    sample->record = record.index;
    for (const Flaw& flaw : sample->flaws) {
      if (!flaw.box) return drop(record, flaw.message);
    }
    const SampleEdit edit = repairing_.plan(*sample);
    if (edit.drops_sample) return {};
    if (edit.is_empty() && !has_new_id) return std::string(record.data);
    if (!formats::apply_edit(edit, *sample, *example)) return drop(record, "it has no class left");
    return formats::serialise(*example);
  }

 private:
  void log(const Record& record, const std::string& text) const {
    repairing_.log({place_of(input_, record), text});
  }

  std::nullopt_t drop(const Record& record, const std::string& why) const {
    log(record, "dropped the record: " + why);
    return std::nullopt;
  }

  std::string harm_in(const Example& example) const {
    const rules::HarmfulValues only_non_finite;
    std::string harm;
    for_each_numeric(example, [&](const Feature& feature) {
      const auto found = harmful_.find(feature.key);
      const auto& harmful = found == harmful_.end() ? only_non_finite : found->second;
      const auto look_at = [&](double value) {
        if (!harm.empty() || !harmful.contains(value)) return;
        harm = fmt::format("`{}` holds {}", io::as_utf8(feature.key), rules::number(value));
      };
      for (const float value : feature.floats) look_at(value);
      for (const std::int64_t value : feature.ints) look_at(static_cast<double>(value));
    });
    return harm;
  }

  const Input& input_;
  const Repairing& repairing_;
  formats::SampleReader samples_;
  bool needs_examples_ = false;
  std::map<std::string, rules::HarmfulValues, std::less<>> harmful_;
};

void repair_records(const Input& input, const Repairing& repairing, io::Sink& sink) {
  Mender mender(input, repairing);
  formats::RecordReader reader = records_of(input);
  while (const std::optional<Record> record = reader.next()) {
    if (const auto data = mender.mend(*record)) formats::write_record(*data, sink);
  }
}

}  // namespace

std::vector<Reader> record_readers() {
  return {{.format = "TFRecord",
           .items = "records",
           .recognises = holds_records,
           .scan = scan_records,
           .repair = repair_records}};
}

}  // namespace whynan::scan
