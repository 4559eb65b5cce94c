#include "formats/zip_writer.h"

#include <fmt/core.h>
#include <zlib.h>

#include <array>
#include <initializer_list>
#include <utility>

namespace whynan::formats {
namespace {

constexpr std::size_t kLongestCall = 1 << 30;  // zlib counts in 32 bits.

class MemberSink : public io::Sink {
 public:
  MemberSink(io::Sink& sink, bool is_deflated) : sink_(sink), is_deflated_(is_deflated) {
    if (is_deflated && deflateInit2(&stream_, Z_DEFAULT_COMPRESSION, Z_DEFLATED, -MAX_WBITS, 8,
                                    Z_DEFAULT_STRATEGY) != Z_OK) {
      throw io::WriteError("there is no memory to compress with");
    }
  }
  ~MemberSink() override { deflateEnd(&stream_); }
  MemberSink(const MemberSink&) = delete;
  MemberSink& operator=(const MemberSink&) = delete;

  void write(std::string_view bytes) override {
    for (std::size_t at = 0; at < bytes.size(); at += kLongestCall) {
      const std::string_view piece = bytes.substr(at, kLongestCall);
      checksum = crc32_z(checksum, reinterpret_cast<const Bytef*>(piece.data()), piece.size());
      size += piece.size();
      is_deflated_ ? compress(piece, Z_NO_FLUSH) : emit(piece);
    }
  }
  void finish() override {
    if (is_deflated_) compress({}, Z_FINISH);
  }

  std::uint64_t checksum = 0, size = 0, stored_size = 0;

 private:
  void emit(std::string_view bytes) {
    sink_.write(bytes);
    stored_size += bytes.size();
  }
  void compress(std::string_view bytes, int flush) {
    std::array<char, 1 << 15> out{};
    stream_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(bytes.data()));
    stream_.avail_in = static_cast<uInt>(bytes.size());
    do {
      stream_.next_out = reinterpret_cast<Bytef*>(out.data());
      stream_.avail_out = out.size();
      deflate(&stream_, flush);
      emit({out.data(), out.size() - stream_.avail_out});
    } while (stream_.avail_out == 0);
  }

  io::Sink& sink_;
  bool is_deflated_;
  z_stream stream_{};
};

// Each number is given with its size in bytes.
std::string packed(std::initializer_list<std::pair<std::uint64_t, int>> numbers) {
  std::string bytes;
  for (const auto& [value, size] : numbers) {
    for (int at = 0; at < size; ++at) bytes += static_cast<char>(value >> (8 * at));
  }
  return bytes;
}

constexpr std::uint64_t kZip64Version = 45;
constexpr std::uint64_t kSeeZip64 = 0xffffffff;

}  // namespace

void ZipWriter::add(const std::string& name, bool is_deflated,
                    const std::function<void(io::Sink&)>& write) {
  constexpr std::uint64_t kSizesFollow = 0x8, kUtf8 = 0x800, kFirstDayOf1980 = 0x210000;
  const std::string common = packed({{kZip64Version, 2},
                                     {kSizesFollow | kUtf8, 2},
                                     {is_deflated ? Z_DEFLATED : 0, 2},
                                     {kFirstDayOf1980, 4}});
  const std::string sizes = packed({{kSeeZip64, 4}, {kSeeZip64, 4}, {name.size(), 2}});
  const std::string header =
      fmt::format("PK\3\4{}{}{}{}{}{}", common, packed({{0, 4}}), sizes, packed({{20, 2}}), name,
                  packed({{1, 2}, {16, 2}, {0, 8}, {0, 8}}));
  sink_.write(header);
  MemberSink data(sink_, is_deflated);
  write(data);
  data.finish();
  const std::string trailer =
      packed({{0x08074b50, 4}, {data.checksum, 4}, {data.stored_size, 8}, {data.size, 8}});
  sink_.write(trailer);

  directory_ += fmt::format(
      "PK\1\2{}{}{}{}{}{}{}", packed({{kZip64Version, 2}}), common, packed({{data.checksum, 4}}),
      sizes, packed({{28, 2}, {0, 6}, {0, 4}, {kSeeZip64, 4}}), name,
      packed({{1, 2}, {24, 2}, {data.size, 8}, {data.stored_size, 8}, {offset_, 8}}));
  offset_ += header.size() + data.stored_size + trailer.size();
  ++count_;
}

void ZipWriter::finish() {
  sink_.write(directory_);
  sink_.write(packed({{0x06064b50, 4}, {44, 8}, {kZip64Version, 2}, {kZip64Version, 2}, {0, 8}}));
  sink_.write(packed({{count_, 8}, {count_, 8}, {directory_.size(), 8}, {offset_, 8}}));
  sink_.write(packed({{0x07064b50, 4}, {0, 4}, {offset_ + directory_.size(), 8}, {1, 4}}));
  sink_.write(packed({{0x06054b50, 4}, {0, 4}, {~0ULL, 4}, {~0ULL, 8}, {0, 2}}));
}

}  // namespace whynan::formats
