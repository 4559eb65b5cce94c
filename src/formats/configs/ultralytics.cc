#include "formats/configs/trainers.h"

namespace whynan::formats {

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

}  // namespace whynan::formats
