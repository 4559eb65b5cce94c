#include "formats/configs/trainers.h"

namespace whynan::formats {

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

}  // namespace whynan::formats
