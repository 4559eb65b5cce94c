#include "capsule/file.h"

#include <fmt/format.h>
#include <isa-l/crc.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "formats/checkpoints/safetensors.h"
#include "io/read_error.h"
#include "numeric/dtype.h"
#include "output/marks.h"
#include "report/json.h"
#include "rules/catalog.h"

namespace whynan::capsule {
namespace {

using Json = nlohmann::ordered_json;
using Kind = io::ReadError::Kind;

constexpr std::string_view kVersion = "1";
constexpr std::size_t kSizeField = 8;

// In the order of `DType`.
constexpr std::array<std::string_view, 13> kTypeNames{
    "F64", "F32", "F16", "BF16", "I64", "I32", "I16", "I8", "U64", "U32", "U16", "U8", "BOOL"};

// safetensors has no checksum, and a flipped bit would pass for a machine that computes
// differently.
std::string checksum_of(const Capsule& capsule, std::string_view ops) {
  std::uint32_t crc = 0;
  const auto add = [&](std::string_view bytes) {
    crc = crc32_gzip_refl(crc, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
  };
  add(ops);
  for (const auto& [name, tensor] : capsule.tensors) add(tensor.bytes);
  return fmt::format("{:08x}", crc);
}

std::string text_of(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// One list of keys serves both directions.
template <typename StatsType, typename Visit>
void for_each_figure(StatsType& stats, Visit visit) {
  visit("count", stats.count);
  visit("nan", stats.nan);
  visit("pos_inf", stats.pos_inf);
  visit("neg_inf", stats.neg_inf);
  visit("min", stats.min);
  visit("max", stats.max);
  visit("mean", stats.mean);
}

Json encode(const SavedOp& op) {
  Json outputs = Json::array();
  for (std::size_t i = 0; i < op.outputs.size(); ++i) {
    Json output = {{"tensor", op.outputs[i]}};
    for_each_figure(op.result.outputs.at(i), [&](const char* key, auto figure) {
      if (std::isfinite(static_cast<double>(figure))) output[key] = figure;
    });
    outputs.push_back(std::move(output));
  }
  return {{"name", op.name},       {"arguments", op.arguments}, {"title", op.title},
          {"place", op.place},     {"outputs", outputs},        {"error", op.result.error},
          {"origin", op.is_origin}};
}

SavedOp decode_op(const Json& json) {
  SavedOp op{.name = json.at("name"),
             .arguments = json.at("arguments"),
             .title = json.at("title"),
             .place = json.at("place"),
             .result = {.error = json.at("error")},
             .is_origin = json.at("origin")};
  for (const Json& output : json.at("outputs")) {
    op.outputs.push_back(output.at("tensor"));
    for_each_figure(op.result.outputs.emplace_back(),
                    [&](const char* key, auto& figure) { figure = output.value(key, figure); });
  }
  return op;
}

Json metadata_of(const Capsule& capsule) {
  Json ops = Json::array();
  for (const SavedOp& op : capsule.ops) ops.push_back(encode(op));
  return {{output::kCapsuleKey, kVersion},
          {"framework", capsule.framework},
          {"environment", text_of(capsule.environment)},
          {"checksum", checksum_of(capsule, text_of(ops))},
          {"report", report::to_json_with_curves(capsule.report)},
          {"ops", text_of(ops)}};
}

SavedTensor read_tensor(const io::PlainFile& file, const formats::SafetensorsEntry& entry) {
  const auto* type = std::ranges::find(kTypeNames, entry.dtype);
  if (type == kTypeNames.end()) {
    throw io::ReadError(Kind::kCorrupt,
                        fmt::format("tensor {} has the type {}", entry.name, entry.dtype));
  }
  SavedTensor tensor{static_cast<DType>(type - kTypeNames.begin()),
                     {entry.shape.begin(), entry.shape.end()}};
  auto size = static_cast<double>(size_of(tensor.dtype));
  for (const std::int64_t extent : tensor.shape) size *= static_cast<double>(extent);
  if (size != static_cast<double>(entry.size)) {
    throw io::ReadError(Kind::kCorrupt,
                        fmt::format("the shape of tensor {} does not fit its size", entry.name));
  }
  tensor.bytes = file.bytes(entry.offset, entry.size);
  return tensor;
}

}  // namespace

bool is_capsule(std::string_view head) {
  return formats::is_safetensors(head) && output::has_capsule_mark(head);
}

std::string bytes_of(const Capsule& capsule) {
  Json header = {{"__metadata__", metadata_of(capsule)}};
  std::size_t size = 0;
  for (const auto& [name, tensor] : capsule.tensors) {
    header[name] = {{"dtype", kTypeNames.at(static_cast<std::size_t>(tensor.dtype))},
                    {"shape", tensor.shape},
                    {"data_offsets", {size, size + tensor.bytes.size()}}};
    size += tensor.bytes.size();
  }
  std::string text = text_of(header);
  text.append((kSizeField - text.size() % kSizeField) % kSizeField, ' ');

  std::string bytes;
  bytes.reserve(kSizeField + text.size() + size);
  for (std::size_t i = 0; i < kSizeField; ++i) bytes += static_cast<char>(text.size() >> (8 * i));
  bytes += text;
  for (const auto& [name, tensor] : capsule.tensors) bytes += tensor.bytes;
  return bytes;
}

Capsule read(const std::filesystem::path& path) {
  const io::PlainFile file(path);
  if (!is_capsule(file.bytes(0, std::min<std::uint64_t>(file.size(), 256)))) {
    throw io::ReadError(Kind::kUnchecked, "it is not a capsule");
  }
  formats::SafetensorsHeader header = formats::read_safetensors_header(file);
  if (const std::string& version = header.metadata[output::kCapsuleKey]; version != kVersion) {
    throw io::ReadError(Kind::kUnchecked,
                        fmt::format("it has format version {}, and this whynan reads version {}; "
                                    "upgrade whynan",
                                    version, kVersion));
  }
  if (file.size() < header.file_size) {
    throw io::ReadError(Kind::kTruncated, fmt::format("it ends after {} of its {} bytes",
                                                      file.size(), header.file_size));
  }

  Capsule capsule{.framework = header.metadata["framework"]};
  std::uint64_t size = 0;
  for (const formats::SafetensorsEntry& entry : header.entries) {
    size += entry.size;
    if (size > kSizeCap) throw io::ReadError(Kind::kCorrupt, "its tensors exceed the size cap");
    capsule.tensors[entry.name] = read_tensor(file, entry);
  }
  if (checksum_of(capsule, header.metadata["ops"]) != header.metadata["checksum"]) {
    throw io::ReadError(Kind::kCorrupt, "its ops and tensors do not match their checksum");
  }
  try {
    capsule.report = report::from_json(header.metadata["report"], rules::rule_with_id);
    Json::parse(header.metadata["environment"]).get_to(capsule.environment);
    for (const Json& op : Json::parse(header.metadata["ops"])) capsule.ops.push_back(decode_op(op));
  } catch (const Json::exception&) {
    throw io::ReadError(Kind::kCorrupt, "its `environment` or its `ops` are not as they should be");
  } catch (const std::invalid_argument& error) {
    throw io::ReadError(Kind::kCorrupt, fmt::format("its header is damaged: {}", error.what()));
  }
  return capsule;
}

}  // namespace whynan::capsule
