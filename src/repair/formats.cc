#include "repair/formats.h"

#include <map>
#include <string_view>

namespace whynan::repair {

Repair repair_for(const scan::Reader& reader) {
  static const std::map<std::string_view, Repair> kRepairs{
      {scan::kTfRecord, repair_records}, {scan::kCoco, repair_coco},
      {scan::kVoc, repair_voc},          {scan::kYolo, repair_yolo},
      {scan::kBoxList, repair_box_list}, {scan::kNpy, repair_npy},
      {scan::kNpz, repair_npz},          {scan::kTable, repair_csv_table},
  };
  const auto found = kRepairs.find(reader.format);
  return found == kRepairs.end() ? nullptr : found->second;
}

}  // namespace whynan::repair
