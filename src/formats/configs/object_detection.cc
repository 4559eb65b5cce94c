#include "formats/configs/trainers.h"

namespace whynan::formats {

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

}  // namespace whynan::formats
