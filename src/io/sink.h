#pragma once

#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string_view>

namespace whynan::io {

class WriteError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Everything here throws `WriteError`.
class Sink {
 public:
  virtual ~Sink() = default;
  virtual void write(std::string_view bytes) = 0;
  // Writes what is still held back. A sink that writes into another does not finish that one.
  virtual void finish() = 0;
};

using SinkPtr = std::unique_ptr<Sink>;

// Fails if `path` exists.
SinkPtr create_file(const std::filesystem::path& path);

}  // namespace whynan::io
