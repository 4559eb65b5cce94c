#pragma once

#include <cstddef>
#include <string>

#include "io/sink.h"
#include "io/source.h"

namespace whynan::formats::annotations {

// Bytes of a text, from `begin` up to `end`.
struct Span {
  std::size_t begin = 0;
  std::size_t end = 0;
};

struct Splice {
  Span span;
  std::string text;
};

// Copies a text, with some spans replaced.
class Splicer {
 public:
  Splicer(io::SourcePtr source, io::Sink& sink) : source_(std::move(source)), sink_(sink) {}

  // Splices come in the order of the text, and do not overlap.
  void apply(const Splice& splice);
  void copy_rest();

 private:
  void advance_to(std::size_t offset, bool copies);

  io::SourcePtr source_;
  io::Sink& sink_;
  std::size_t offset_ = 0;
  std::string buffer_ = std::string(std::size_t{1} << 16, '\0');
};

}  // namespace whynan::formats::annotations
