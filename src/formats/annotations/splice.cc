#include "formats/annotations/splice.h"

#include <algorithm>
#include <limits>

namespace whynan::formats::annotations {

void Splicer::apply(const Splice& splice) {
  advance_to(splice.span.begin, true);
  sink_.write(splice.text);
  advance_to(splice.span.end, false);
}

void Splicer::copy_rest() { advance_to(std::numeric_limits<std::size_t>::max(), true); }

void Splicer::advance_to(std::size_t offset, bool copies) {
  while (offset_ < offset) {
    const std::size_t count =
        source_->read({buffer_.data(), std::min(buffer_.size(), offset - offset_)});
    if (count == 0) return;
    if (copies) sink_.write({buffer_.data(), count});
    offset_ += count;
  }
}

}  // namespace whynan::formats::annotations
