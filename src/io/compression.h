#pragma once

#include <string>
#include <string_view>

#include "io/sink.h"
#include "io/source.h"

namespace whynan::io {

enum class Compression { kNone, kGzip, kZlib };

// By the first bytes of a file, which must also inflate: a zlib header alone is often chance.
Compression compression_of(std::string_view head);
// As much as the first bytes of a file give, up to 64 KiB.
std::string decompress_head(std::string_view head, Compression compression);

// A stream that ends early or is damaged gives all that came before, and then throws.
SourcePtr decompressed(SourcePtr source, Compression compression);
SinkPtr compressed(Sink& sink, Compression compression);

}  // namespace whynan::io
