#include "scan/input.h"

#include <utility>

namespace whynan::scan {
namespace {

constexpr std::size_t kHead = std::size_t{64} << 10;

class CountedSource : public io::Source {
 public:
  CountedSource(io::SourcePtr source, std::atomic<std::int64_t>& total)
      : source_(std::move(source)), total_(total) {}

  std::size_t read(std::span<char> buffer) override {
    const std::size_t count = source_->read(buffer);
    // The scan makes the total negative to call itself off.
    if (total_.fetch_add(static_cast<std::int64_t>(count), std::memory_order_relaxed) < 0) {
      throw Cancelled();
    }
    return count;
  }

 private:
  io::SourcePtr source_;
  std::atomic<std::int64_t>& total_;
};

}  // namespace

io::SourcePtr Input::open() const {
  io::SourcePtr source = io::open_file(path);
  if (bytes_read) source = std::make_unique<CountedSource>(std::move(source), *bytes_read);
  return io::decompressed(std::move(source), compression);
}

io::SourcePtr Input::open_text() const {
  return io::decoded(open(), encoding.value_or(io::Encoding{}));
}

void Input::forget_head() {
  std::string().swap(head);
  std::string().swap(text);
}

void probe(Input& input) {
  const std::string raw = io::read_up_to(*io::open_file(input.path), kHead);
  input.compression = io::compression_of(raw);
  input.head = io::decompress_head(raw, input.compression);
  input.encoding = io::encoding_of(input.head);
  input.text = input.encoding ? io::decode_head(input.head, *input.encoding) : "";
}

}  // namespace whynan::scan
