#include "evidence/setup.h"

#include <algorithm>

namespace whynan {
namespace {

const Names kClassCountKeys = {"num_classes", "n_classes",  "nb_classes",       "num_class",
                               "n_class",     "nclass",     "nclasses",         "class_num",
                               "class_count", "num_labels", "number_of_classes"};
const Names kIgnoreKeys = {"ignore_index", "ignore_label", "ignore_value", "ignore_idx",
                           "void_label"};
const Names kLabelColumnKeys = {"label_column",  "label_col",  "label_column_name",
                                "target_column", "target_col", "target_column_name"};
const Names kBatchKeys = {"batch_size", "train_batch_size",   "per_device_train_batch_size",
                          "batchsize",  "batch_size_per_gpu", "ims_per_batch",
                          "batch"};

// The one value that several settings agree on.
const Setting* agreed(std::vector<const Setting*> found) {
  std::erase_if(found, [](const Setting* one) { return !one->number; });
  const auto differs = [&](const Setting* one) { return one->number != found.front()->number; };
  const bool is_agreed =
      found.size() == 1 || (!found.empty() && std::ranges::none_of(found, differs));
  return is_agreed ? found.front() : nullptr;
}

const Setting* first(const std::vector<const Setting*>& found) {
  return found.empty() ? nullptr : found.front();
}

std::vector<const Setting*> for_training(std::vector<const Setting*> found) {
  std::erase_if(found, [](const Setting* one) {
    return contains_any(one->parent->path(), {"eval", "valid", "val_", "test", "infer"}) ||
           one->parent->name == "val";
  });
  return found;
}

void add_paths(Setup& setup, const Setting& block, std::string_view path, DataRole role) {
  for (const Setting* setting : block.all(path)) {
    if (!setting->value.empty()) setup.paths.push_back({.setting = setting, .role = role});
  }
}

// A list of names, or a map from ids to names.
std::vector<ClassName> names_in(const Settings& settings, const Setting& block,
                                std::string_view key) {
  std::vector<ClassName> names;
  for (const Setting* entry : block.all(key)) {
    if (entry->is_item && !entry->is_block) {
      names.push_back({std::ssize(names), entry->value, {}, settings.source_of(*entry)});
    }
    if (entry->is_item) continue;
    for (const Setting* child : entry->children) {
      const bool is_id = !child->key.empty() && child->key.size() < 10 &&
                         child->key.find_first_not_of("0123456789") == std::string::npos;
      if (!is_id || child->is_item) return {};
      names.push_back({std::stoll(child->key), child->value, {}, settings.source_of(*child)});
    }
  }
  return names;
}

void read_label_map(const Settings& settings, Setup& setup) {
  setup.is_label_map = true;
  for (const Setting* item : settings.root().all("item")) {
    const Setting *id = item->find("id"), *name = item->find("name"),
                  *display_name = item->find("display_name");
    setup.classes.push_back({.id = id ? id->integer() : std::nullopt,
                             .name = name ? name->value : "",
                             .display_name = display_name ? display_name->value : "",
                             .source = settings.source_of(id ? *id : *item)});
  }
}

void read_object_detection(const Settings& settings, Setup& setup) {
  const Setting& root = settings.root();
  setup.trainer = Trainer::kObjectDetectionApi;
  for (const Setting* model : root.all("model")) {
    for (const Setting* kind : model->children) setup.num_classes = kind->find("num_classes");
  }
  setup.max_instances = root.find("train_input_reader.max_number_of_boxes");
  if (!setup.max_instances) setup.max_instances = root.find("train_config.max_number_of_boxes");
  setup.batch_size = root.find("train_config.batch_size");
  if (const Setting* optimizer = root.find("train_config.optimizer")) {
    for (const Setting* kind : optimizer->children) {
      const Setting* rate = kind->find("learning_rate");
      if (!rate || rate->children.empty()) continue;
      setup.optimizer = kind->name;
      for (const Setting* field : rate->children.back()->children) {
        if (is_rate_key(field->name)) setup.rate = field;
      }
    }
  }
  add_paths(setup, root, "train_input_reader.tf_record_input_reader.input_path",
            DataRole::kTraining);
  add_paths(setup, root, "eval_input_reader.tf_record_input_reader.input_path",
            DataRole::kValidation);
  add_paths(setup, root, "train_input_reader.label_map_path", DataRole::kLabelMap);
  add_paths(setup, root, "eval_input_reader.label_map_path", DataRole::kLabelMap);
}

void read_optimizer(const Settings& settings, Setup& setup) {
  std::vector<const Setting*> rates;
  for (const Setting& setting : settings.each()) {
    if (setting.is_scalar() && is_rate_key(setting.name)) rates.push_back(&setting);
    if (!setting.parent || !setup.optimizer.empty()) continue;
    const std::string text = setting.name + " " + setting.word();
    if ((contains_any(setting.path(), {"optim"}) || setting.name == "opt") &&
        contains_any(text, {"adam", "sgd", "rmsprop", "lion", "adadelta", "adagrad", "lars"})) {
      setup.optimizer = text;
    }
  }
  setup.rate = agreed(rates);
  setup.batch_size = agreed(for_training(settings.named(kBatchKeys)));
}

void read_tao(const Settings& settings, Setup& setup) {
  const Setting& root = settings.root();
  setup.trainer = Trainer::kTao;
  read_optimizer(settings, setup);
  setup.is_mask_rcnn = root.find("maskrcnn_config") || root.find("data_config.val_json_file");
  if (setup.is_mask_rcnn) setup.optimizer = "sgd";
  setup.num_classes = root.find("data_config.num_classes");
  if (!setup.num_classes) setup.num_classes = root.find("dataset_config.num_classes");
  setup.max_instances = root.find("data_config.max_num_instances");
  for (const Setting* data : root.children) {
    add_paths(setup, *data, "training_file_pattern", DataRole::kTraining);
    add_paths(setup, *data, "data_sources.tfrecords_path", DataRole::kTraining);
    add_paths(setup, *data, "validation_file_pattern", DataRole::kValidation);
    add_paths(setup, *data, "validation_data_source.tfrecords_path", DataRole::kValidation);
    add_paths(setup, *data, "val_json_file", DataRole::kValidationTruth);
  }
}

void read_ultralytics(const Settings& settings, Setup& setup) {
  const Setting& root = settings.root();
  setup.trainer = Trainer::kUltralytics;
  setup.num_classes = root.find("nc");
  setup.classes = names_in(settings, root, "names");
  setup.data_root = root.find("path");
  add_paths(setup, root, "train", DataRole::kTraining);
  add_paths(setup, root, "val", DataRole::kValidation);
  add_paths(setup, root, "validation", DataRole::kValidation);
  add_paths(setup, root, "test", DataRole::kOther);
}

// A key names data if it is made of these words alone, as `train_img_dir` is.
struct DataWords {
  bool has_train = false, has_validation = false, has_images = false, has_masks = false;
  bool has_data = false, has_place = false, has_other = false;

  explicit DataWords(std::string_view name) {
    for (std::size_t begin = 0; begin < name.size();) {
      const std::size_t end = std::min(name.find_first_of("_.", begin), name.size());
      flag_for(name.substr(begin, end - begin)) = true;
      begin = end + 1;
    }
  }

  bool& flag_for(std::string_view word) {
    if (is_one_of(word, {"train", "training"})) return has_train;
    if (is_one_of(word, {"val", "valid", "validation", "eval", "dev"})) return has_validation;
    if (is_one_of(word, {"image", "images", "img", "imgs"})) return has_images;
    if (is_one_of(word, {"mask", "masks", "seg"})) return has_masks;
    if (is_one_of(word, {"data", "dataset", "datasets", "ann", "anno", "annotation", "annotations",
                         "label", "labels", "csv", "records", "record", "tfrecord", "tfrecords",
                         "shards", "parquet", "features", "targets"})) {
      return has_data;
    }
    if (is_one_of(word, {"path", "paths", "dir", "directory", "folder", "file", "files", "root",
                         "pattern", "glob", "json", "set", "input"})) {
      return has_place;
    }
    return has_other;
  }
};

std::optional<DataRole> role_of(const Setting& setting) {
  if (setting.value.empty() || setting.number || setting.is_on() || setting.is_off()) return {};
  const std::string above = setting.parent->path();
  // `train_dir` is where TensorFlow's older scripts write their checkpoints.
  if (setting.name == "train_dir" && !setting.parent->find("val_dir") &&
      !contains_any(above, {"data"})) {
    return {};
  }
  if (contains_any(above, {"out", "save", "log", "checkpoint", "ckpt", "cache", "result", "export",
                           "model", "vis", "predict", "infer", "test", "hydra"})) {
    return {};
  }
  const DataWords own(setting.name), outer(above);
  const bool says_what = own.has_images || own.has_masks || own.has_data || own.has_train ||
                         own.has_validation || (own.has_place && outer.has_data);
  if (own.has_other || !says_what) return {};
  if (own.has_masks) return DataRole::kMasks;
  if (own.has_images) return DataRole::kImages;
  if (own.has_validation || (outer.has_validation && !own.has_train)) return DataRole::kValidation;
  return own.has_train || outer.has_train ? DataRole::kTraining : DataRole::kOther;
}

void read_generic(const Settings& settings, Setup& setup) {
  read_optimizer(settings, setup);
  setup.num_classes = agreed(settings.named(kClassCountKeys));
  if (!setup.num_classes) setup.num_classes = agreed(settings.named({"classes"}));
  setup.ignore_index = agreed(settings.named(kIgnoreKeys));
  setup.label_column = first(settings.named(kLabelColumnKeys));
  for (const Setting& setting : settings.each()) {
    if (!setting.parent) continue;
    const bool is_list = setting.is_item != setting.is_block;
    if (setup.classes.empty() && is_list && !setting.number &&
        is_one_of(setting.name, {"class_names", "classes", "names", "label_names", "id2label"}) &&
        (setting.name != "names" ||
         (setup.num_classes && setup.num_classes->parent == setting.parent))) {
      setup.classes = names_in(settings, *setting.parent, setting.name);
    }
    if (!setup.label_column && is_one_of(setting.name, {"target", "label"}) &&
        is_one_of(setting.parent->name, {"data", "dataset"}) && setting.is_scalar() &&
        !contains_any(setting.value, {".", "/"})) {
      setup.label_column = &setting;
    }
    const auto role = role_of(setting);
    if (!role) continue;
    setup.paths.push_back({.setting = &setting, .role = *role});
    if (!setup.data_root && *role == DataRole::kOther &&
        is_one_of(setting.name, {"root", "root_dir", "dir", "data_root", "data_dir", "dataset_dir",
                                 "dataset_root"})) {
      setup.data_root = &setting;
    }
  }
  // A root that other paths start from may hold much that this run does not use.
  if (setup.paths.size() > 1) {
    std::erase_if(setup.paths, [&](const DataPath& one) { return one.setting == setup.data_root; });
  }
}

std::optional<Stated> stated(const Settings& settings, const Setting* setting) {
  const auto value = setting ? setting->integer() : std::nullopt;
  if (!value) return {};
  return Stated{*value, setting->key, settings.source_of(*setting)};
}

}  // namespace

bool is_rate_key(std::string_view name) {
  return is_one_of(name, {"lr", "lr0", "learning_rate", "base_lr", "max_lr", "peak_lr", "init_lr",
                          "initial_lr", "learning_rate_base", "base_learning_rate",
                          "init_learning_rate", "initial_learning_rate", "max_learning_rate"});
}

bool is_batch_key(std::string_view name) { return name != "batch" && is_one_of(name, kBatchKeys); }

bool is_class_count_key(std::string_view name) { return is_one_of(name, kClassCountKeys); }

bool is_accumulation_key(std::string_view name) {
  return is_one_of(name, {"gradient_accumulation_steps", "accumulate_grad_batches", "accum_iter",
                          "accumulation_steps", "grad_accum", "grad_accum_steps", "update_freq"});
}

bool is_training_key(std::string_view name) {
  if (is_rate_key(name) || is_one_of(name, kClassCountKeys) || is_one_of(name, kIgnoreKeys) ||
      is_one_of(name, kLabelColumnKeys) || is_batch_key(name) ||
      is_one_of(name, {"optimizer", "epochs", "num_epochs", "max_epochs", "num_train_epochs",
                       "max_steps", "warmup_steps", "weight_decay", "fp16", "bf16", "class_names",
                       "mixed_precision", "torch_dtype"})) {
    return true;
  }
  const DataWords words(name);
  return !words.has_other && words.has_train && (words.has_data || words.has_place);
}

std::optional<std::int64_t> Setup::classes_needed() const {
  const auto count = num_classes ? num_classes->integer() : std::nullopt;
  if (!count || classes.empty() || trainer == Trainer::kUnknown) return {};
  std::int64_t needed = 0;
  for (const ClassName& one : classes) needed = std::max(needed, one.id.value_or(0));
  if (trainer == Trainer::kUltralytics) needed = std::ssize(classes);
  return needed > *count ? std::optional(needed) : std::nullopt;
}

Setup setup_of(const Settings& settings) {
  const Setting& root = settings.root();
  const auto has = [&](Names paths) {
    return std::ranges::any_of(paths, [&](auto path) { return root.find(path) != nullptr; });
  };
  Setup setup;
  if (settings.syntax() != Syntax::kTextProto) {
    const Setting* train = root.find("train");
    const bool is_dataset = train && !train->is_block && has({"names", "nc"});
    (is_dataset ? read_ultralytics : read_generic)(settings, setup);
  } else if (has({"item"})) {
    read_label_map(settings, setup);
  } else if (has({"model", "train_input_reader", "eval_input_reader"})) {
    read_object_detection(settings, setup);
  } else if (has({"data_config", "dataset_config", "maskrcnn_config", "model_config"})) {
    read_tao(settings, setup);
  } else {
    read_generic(settings, setup);
  }
  return setup;
}

Expectations expectations_of(const Settings& settings, const Setup& setup) {
  Expectations expected{.trainer = setup.trainer,
                        .num_classes = stated(settings, setup.num_classes),
                        .ignore_index = stated(settings, setup.ignore_index),
                        .max_instances = stated(settings, setup.max_instances),
                        .label_column = setup.label_column ? setup.label_column->value : ""};
  // Elsewhere, one output means a regression or a label that is 0 or 1.
  const std::int64_t fewest = setup.trainer == Trainer::kUnknown ? 2 : 1;
  if (expected.num_classes && expected.num_classes->value < fewest) expected.num_classes.reset();
  expected.reduces_zero_label = std::ranges::any_of(
      settings.named({"reduce_zero_label", "do_reduce_labels", "reduce_labels"}), &Setting::is_on);
  for (const char* path :
       {"maskrcnn_config.include_mask", "train_input_reader.load_instance_masks"}) {
    const Setting* masks = settings.root().find(path);
    if (masks && masks->is_on())
      expected.instance_masks = {1, masks->key, settings.source_of(*masks)};
  }
  const Source by_default{.file = settings.file()};
  if (setup.trainer == Trainer::kObjectDetectionApi) {
    expected.first_class = 1;
    if (!expected.max_instances) expected.max_instances = {100, "max_number_of_boxes", by_default};
  } else if (setup.is_mask_rcnn) {
    if (!expected.max_instances || expected.max_instances->value == 0) {
      expected.max_instances = {200, "max_num_instances", by_default};
    }
    const Setting* skips = settings.root().find("data_config.skip_crowd_during_training");
    expected.skips_crowds = skips && skips->is_on();
  } else if (setup.trainer == Trainer::kTao) {
    expected.trainer = Trainer::kUnknown;  // TAO's other networks read records in other ways.
  }
  // A generic list of names need not be spelt as the data spells them.
  if (setup.classes.empty() || (setup.trainer == Trainer::kUnknown && !setup.is_label_map)) {
    return expected;
  }
  expected.label_map_file = setup.classes.front().source.file;
  for (const ClassName& one : setup.classes) {
    if (one.id && !one.display_name.empty()) expected.label_map[one.display_name] = *one.id;
  }
  for (const ClassName& one : setup.classes) {
    if (one.id && !one.name.empty()) expected.label_map[one.name] = *one.id;
  }
  // Where the count is too low for the names, the setting is at fault and the data is not.
  const bool is_yolo = setup.trainer == Trainer::kUltralytics;
  const auto needed = setup.classes_needed();
  if (needed || (is_yolo && !expected.num_classes)) {
    expected.num_classes = {needed.value_or(std::ssize(setup.classes)),
                            is_yolo ? "names" : "label map",
                            std::ranges::max(setup.classes, {}, &ClassName::id).source};
  }
  return expected;
}

}  // namespace whynan
