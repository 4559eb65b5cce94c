#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "formats/annotations/coco_index.h"

namespace whynan::formats::annotations {
namespace {

using Type = JsonValue::Type;

// The mask API counts runs in 32 bits.
constexpr std::int64_t kLongestRun = std::numeric_limits<std::uint32_t>::max();

Flaw bad_polygon(std::string message, bool is_tolerated = false) {
  return {
      .kind = Flaw::Kind::kBadPolygon, .message = std::move(message), .is_tolerated = is_tolerated};
}

Flaw bad_mask(std::string message) {
  return {.kind = Flaw::Kind::kBadMask, .message = std::move(message)};
}

std::optional<Flaw> read_polygons(const JsonValue& polygons) {
  std::optional<Flaw> tolerated;
  for (const JsonValue& polygon : polygons.items) {
    if (!polygon.is(Type::kArray)) {
      return bad_polygon("has a flat `segmentation`, where a list of polygons belongs");
    }
    for (const JsonValue& value : polygon.items) {
      if (value.is(Type::kArray)) {
        return bad_polygon("has a polygon of pairs, where a flat list of x and y belongs");
      }
      if (!value.is(Type::kNumber) || !std::isfinite(value.number)) {
        return bad_polygon(fmt::format("has {} in a polygon", cited(value.token)));
      }
    }
    // Detectron2 and MMDetection leave such a polygon out.
    const std::size_t count = polygon.items.size() + polygon.counted;
    if (count % 2 != 0 || (count > 0 && count < 6)) {
      tolerated = bad_polygon(
          fmt::format("has a polygon of {} values, where it takes 3 or more pairs", count), true);
    }
  }
  return tolerated;
}

std::optional<std::int64_t> sum_of_runs(const JsonValue& counts) {
  std::int64_t sum = 0;
  for (const JsonValue& item : counts.items) {
    const auto run = whole_number(item.token);
    if (!run || *run < 0 || *run > kLongestRun) return {};
    sum += *run;
  }
  return sum;
}

// Each character holds 5 bits, lowest first, and a flag that more follow; the highest bit is the
// sign. From the fourth on, a run is stored as its difference from the last run but one.
std::optional<std::int64_t> sum_of_compressed_runs(std::string_view text) {
  std::int64_t sum = 0;
  std::array<std::int64_t, 2> earlier{};
  for (std::size_t at = 0, count = 0; at < text.size(); ++count) {
    std::int64_t run = 0;
    int shift = 0;
    int bits = 0;
    do {
      if (at == text.size() || shift > 30) return {};
      bits = text[at++] - '0';
      if (bits < 0 || bits > 0x3f) return {};
      run += static_cast<std::int64_t>(bits & 0x1f) << shift;
      shift += 5;
    } while ((bits & 0x20) != 0);
    if ((bits & 0x10) != 0) run -= std::int64_t{1} << shift;
    if (count > 2) run += earlier[count % 2];
    if (run < 0 || run > kLongestRun) return {};
    earlier[count % 2] = run;
    sum += run;
  }
  return sum;
}

std::optional<std::int32_t> side_in(const JsonValue& value) {
  const auto side = whole_number(value.token);
  if (!side || *side < 0 || *side > std::numeric_limits<std::int32_t>::max()) return {};
  return static_cast<std::int32_t>(*side);
}

std::optional<Flaw> read_mask(const JsonValue& mask, CocoAnnotation& annotation) {
  const JsonValue* size = mask.find("size");
  const JsonValue* counts = mask.find("counts");
  if (!size || !counts) return bad_mask("has a mask that lacks `size` or `counts`");
  const bool is_pair = size->items.size() == 2;
  const auto height = is_pair ? side_in(size->items[0]) : std::nullopt;
  const auto width = is_pair ? side_in(size->items[1]) : std::nullopt;
  if (!height || !width) return bad_mask("has a mask whose `size` is not a height and a width");

  const auto sum =
      counts->is(Type::kString) ? sum_of_compressed_runs(counts->text()) : sum_of_runs(*counts);
  if (!sum) return bad_mask("has a mask whose `counts` are not run lengths");
  const std::int64_t pixels = std::int64_t{*width} * *height;
  if (*sum != pixels) {
    return bad_mask(fmt::format("has a mask whose runs cover {} pixels, where {} x {} has {}", *sum,
                                *width, *height, pixels));
  }
  annotation.mask_size = {*width, *height};
  return {};
}

}  // namespace

std::optional<Flaw> read_segmentation(const JsonValue& segmentation, CocoAnnotation& annotation) {
  if (segmentation.is(Type::kArray)) return read_polygons(segmentation);
  if (!segmentation.items.empty()) return read_mask(segmentation, annotation);
  // Converters for boxes alone leave `{}`, `""` or `0` here.
  return {};
}

}  // namespace whynan::formats::annotations
