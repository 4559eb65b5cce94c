#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string_view>

#include "evidence/sample.h"
#include "finding/report.h"
#include "rules/data/defect.h"
#include "scan/input.h"

namespace whynan::scan {

// The sample's boxes, with those that break `rule` marked. It names the image, and does not read
// it.
std::optional<BoxPicture> picture_of(const Input& input, const Sample& sample,
                                     const std::optional<std::filesystem::path>& image_path,
                                     std::span<const rules::Defect> defects, const Rule* rule);

// Reads the images that the pictures of the first findings name. One that is gone or huge stays
// out.
void load_images(ReportData& report);

}  // namespace whynan::scan
