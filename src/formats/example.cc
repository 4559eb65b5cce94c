#include "formats/example.h"

#include <algorithm>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

namespace whynan::formats {
namespace {

using protozero::pbf_reader;
using protozero::pbf_wire_type;
using protozero::pbf_writer;

struct NotAnExample : protozero::exception {};

// `Feature::Type` has the numbers of the fields that hold each type of list.
constexpr protozero::pbf_tag_type kContext = 1;
constexpr protozero::pbf_tag_type kSequences = 2;
constexpr protozero::pbf_tag_type kItem = 1;  // The only field of each map and list.
constexpr protozero::pbf_tag_type kKey = 1;
constexpr protozero::pbf_tag_type kValue = 2;

// Calls `visit(tag, bytes)` for a message whose fields, up to `last_tag`, all have a length.
template <typename Visit>
void for_each_field(std::string_view message, protozero::pbf_tag_type last_tag, Visit visit) {
  for (pbf_reader reader(message.data(), message.size()); reader.next();) {
    const auto tag = reader.tag();
    if (tag > last_tag || reader.wire_type() != pbf_wire_type::length_delimited) {
      throw NotAnExample();
    }
    const protozero::data_view view = reader.get_view();
    visit(tag, std::string_view(view.data(), view.size()));
  }
}

void read_numbers(std::string_view list, Feature& feature) {
  const bool is_float = feature.type == Feature::Type::kFloat;
  for (pbf_reader reader(list.data(), list.size()); reader.next();) {
    const pbf_wire_type wire = reader.wire_type();
    if (reader.tag() != kItem) throw NotAnExample();
    if (wire == pbf_wire_type::length_delimited && is_float) {
      // protozero only asserts this.
      const std::size_t bytes = pbf_reader(reader).get_view().size();
      if (bytes % sizeof(float) != 0) throw NotAnExample();
      if (feature.floats.empty()) feature.floats.reserve(bytes / sizeof(float));
      for (const float value : reader.get_packed_float()) feature.floats.push_back(value);
    } else if (wire == pbf_wire_type::length_delimited) {
      const auto values = reader.get_packed_int64();
      if (feature.ints.empty()) feature.ints.reserve(values.size());
      for (const std::int64_t value : values) feature.ints.push_back(value);
    } else if (wire == pbf_wire_type::fixed32 && is_float) {
      feature.floats.push_back(reader.get_float());
    } else if (wire == pbf_wire_type::varint && !is_float) {
      feature.ints.push_back(reader.get_int64());
    } else {
      throw NotAnExample();
    }
  }
}

void read_values(std::string_view message, Feature& feature) {
  for_each_field(message, 3, [&](auto tag, std::string_view list) {
    feature.type = static_cast<Feature::Type>(tag);
    if (feature.type == Feature::Type::kBytes) {
      for_each_field(list, kItem, [&](auto, auto value) { feature.bytes.push_back(value); });
    } else {
      read_numbers(list, feature);
    }
  });
}

Feature read_entry(std::string_view entry, bool is_sequence) {
  Feature feature{.stored = entry};
  for_each_field(entry, kValue, [&](auto tag, std::string_view field) {
    if (tag == kKey) {
      feature.key = field;
    } else if (is_sequence) {
      for_each_field(field, kItem, [&](auto, auto step) { read_values(step, feature); });
    } else {
      read_values(field, feature);
    }
  });
  return feature;
}

// Nested writers leave out an empty message, and an empty list must keep its type.
std::string field(protozero::pbf_tag_type tag, std::string_view bytes) {
  std::string message;
  pbf_writer(message).add_bytes(tag, bytes.data(), bytes.size());
  return message;
}

std::string entry_of(const Feature& feature) {
  if (!feature.stored.empty()) return std::string(feature.stored);
  std::string list;
  pbf_writer writer(list);
  for (const std::string_view value : feature.bytes) {
    writer.add_bytes(kItem, value.data(), value.size());
  }
  writer.add_packed_float(kItem, feature.floats.begin(), feature.floats.end());
  writer.add_packed_int64(kItem, feature.ints.begin(), feature.ints.end());
  const auto type = static_cast<protozero::pbf_tag_type>(feature.type);
  return field(kKey, feature.key) + field(kValue, type == 0 ? "" : field(type, list));
}

std::string map_of(const std::vector<Feature>& features) {
  std::string map;
  for (const Feature& feature : features) map += field(kItem, entry_of(feature));
  return map;
}

}  // namespace

const Feature* Example::find(std::string_view key) const {
  const auto found = std::find_if(features.rbegin(), features.rend(),
                                  [&](const Feature& feature) { return feature.key == key; });
  return found == features.rend() ? nullptr : &*found;
}

std::optional<Example> parse_example(std::string_view record) {
  Example example;
  try {
    for_each_field(record, kSequences, [&](auto tag, std::string_view map) {
      auto& features = tag == kContext ? example.features : example.sequences;
      for_each_field(map, kItem, [&](auto, std::string_view entry) {
        features.push_back(read_entry(entry, tag == kSequences));
      });
    });
  } catch (const protozero::exception&) {
    return {};
  }
  return example;
}

std::string serialise(const Example& example) {
  std::string record = field(kContext, map_of(example.features));
  if (!example.sequences.empty()) record += field(kSequences, map_of(example.sequences));
  return record;
}

}  // namespace whynan::formats
