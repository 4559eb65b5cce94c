#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "evidence/array.h"
#include "io/plain_file.h"

// A safetensors file is `u64 size | JSON header | data`. All of this throws `io::ReadError`.
namespace whynan::formats {

struct SafetensorsEntry {
  std::string name{};
  std::string dtype{};  // As written: "BF16".
  Shape shape{};
  std::uint64_t offset = 0;  // In the file.
  std::uint64_t size = 0;
};

struct SafetensorsHeader {
  std::map<std::string, std::string> metadata{};
  std::vector<SafetensorsEntry> entries{};  // By offset.
  std::uint64_t file_size = 0;              // What the file should have.
};

bool is_safetensors(std::string_view head);
// It looks at the header alone, so the data may be cut short.
SafetensorsHeader read_safetensors_header(const io::PlainFile& file);
void visit_safetensors(const io::PlainFile& file, const SafetensorsHeader& header,
                       ArrayVisitor& visitor);

// The `weight_map` of a `*.index.json`: the shard that holds each tensor. Empty if it has none.
std::multimap<std::string, std::string> read_shard_index(const io::PlainFile& file);

}  // namespace whynan::formats
