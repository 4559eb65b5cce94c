#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "io/sink.h"

namespace whynan::formats {

// Writes Zip64 without ever going back, so the sizes follow each member's data.
class ZipWriter {
 public:
  explicit ZipWriter(io::Sink& sink) : sink_(sink) {}
  void add(const std::string& name, bool is_deflated, const std::function<void(io::Sink&)>& write);
  // Does not finish the sink.
  void finish();

 private:
  io::Sink& sink_;
  std::uint64_t offset_ = 0;
  std::uint64_t count_ = 0;
  std::string directory_;
};

}  // namespace whynan::formats
