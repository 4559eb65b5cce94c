#include "formats/image_header.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <stdexcept>
#include <string_view>

namespace whynan::formats {
namespace {

using namespace std::string_view_literals;

struct EndsEarly : std::exception {};
struct Damaged : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Reading past the end throws `EndsEarly`.
struct View {
  const ImageBytes* bytes = nullptr;
  bool is_big_endian = false;

  std::uint64_t size() const { return bytes->size; }
  void require(std::uint64_t offset, std::uint64_t count) const {
    if (offset > size() || count > size() - offset) throw EndsEarly();
  }
  std::string text(std::uint64_t offset, std::size_t count) const {
    require(offset, count);
    return bytes->read(offset, count);
  }
  std::uint64_t number(std::uint64_t offset, std::size_t width) const {
    std::string digits = text(offset, width);
    if (!is_big_endian) std::ranges::reverse(digits);
    std::uint64_t value = 0;
    for (const char digit : digits) value = value << 8 | static_cast<unsigned char>(digit);
    return value;
  }
  bool ends_with(std::string_view tail) const {
    return size() >= tail.size() && text(size() - tail.size(), tail.size()) == tail;
  }
};

void set_size(Image& image, std::uint64_t width, std::uint64_t height) {
  constexpr std::uint64_t kLongestSide = 0x7fffffff;
  if (width == 0 || height == 0 || width > kLongestSide || height > kLongestSide) {
    throw Damaged("its header states an impossible size");
  }
  image.width = static_cast<std::int64_t>(width);
  image.height = static_cast<std::int64_t>(height);
}

// The last value of each integer tag in the first directory of a TIFF, which is also EXIF's format.
std::map<std::uint64_t, std::uint64_t> tiff_tags(View view) {
  view.is_big_endian = view.text(0, 2) == "MM";
  const bool is_big_tiff = view.number(2, 2) == 43;
  const std::size_t word = is_big_tiff ? 8 : 4;
  const std::size_t count_width = is_big_tiff ? 8 : 2;
  const std::uint64_t directory = view.number(word, word);
  const std::uint64_t entries = view.number(directory, count_width);
  std::map<std::uint64_t, std::uint64_t> tags;
  for (std::uint64_t i = 0; i < std::min<std::uint64_t>(entries, 0xffff); ++i) {
    const std::uint64_t entry = directory + count_width + i * (4 + 2 * word);
    const std::uint64_t type = view.number(entry + 2, 2);
    const std::size_t width = type == 3 ? 2 : type == 4 ? 4 : type == 16 ? 8 : 0;
    const std::uint64_t count = view.number(entry + 4, word);
    if (width == 0 || count == 0) continue;
    const std::uint64_t slot = entry + 4 + word;
    const std::uint64_t values = count <= word / width ? slot : view.number(slot, word);
    tags[view.number(entry, 2)] = view.number(values + (count - 1) * width, width);
  }
  return tags;
}

int orientation_in(std::map<std::uint64_t, std::uint64_t> tags) {
  const std::uint64_t orientation = tags[274];
  return orientation >= 1 && orientation <= 8 ? static_cast<int>(orientation) : 1;
}

int exif_orientation(const std::string& exif) {
  const ImageBytes bytes{exif.size(), [&](std::uint64_t offset, std::size_t count) {
                           return exif.substr(offset, count);
                         }};
  try {
    return orientation_in(tiff_tags({&bytes}));
  } catch (const EndsEarly&) {
    return 1;  // Decoders ignore broken EXIF data.
  }
}

// Cameras append videos and previews, so the end marker need not be last.
void find_jpeg_end(const View& view, std::uint64_t offset) {
  constexpr std::string_view kEnd = "\xff\xd9";
  constexpr std::uint64_t kStep = 1 << 16;
  if (view.ends_with(kEnd)) return;
  for (; offset < view.size(); offset += kStep) {
    const std::string piece = view.text(offset, std::min(kStep + 1, view.size() - offset));
    if (piece.find(kEnd) != std::string::npos) return;
  }
  throw EndsEarly();
}

void read_jpeg(const View& view, Image& image) {
  for (std::uint64_t offset = 2;;) {
    // Like libjpeg, pass over stray bytes between segments.
    if (view.number(offset++, 1) != 0xff) continue;
    const std::uint64_t marker = view.number(offset, 1);
    if (marker == 0xff || marker <= 1 || (marker >= 0xd0 && marker <= 0xd7)) continue;
    if (marker == 0xd9) throw Damaged("it holds no pixel data");
    if (marker < 0xc0 || marker == 0xd8) throw Damaged("its header holds an invalid marker");
    const std::uint64_t length = view.number(offset + 1, 2);
    const std::uint64_t body = offset + 3;
    view.require(offset + 1, length);
    offset += 1 + length;
    if (marker == 0xda) {
      if (image.width == 0) throw Damaged("it has no frame header");
      find_jpeg_end(view, offset);
      return;
    }
    if (marker <= 0xcf && marker != 0xc4 && marker != 0xc8 && marker != 0xcc) {
      set_size(image, view.number(body + 3, 2), view.number(body + 1, 2));
      image.channels = static_cast<int>(view.number(body + 5, 1));
    } else if (marker == 0xe1 && length > 8 && view.text(body, 6) == "Exif\0\0"sv) {
      image.orientation = exif_orientation(view.text(body + 6, length - 8));
    }
  }
}

void read_png(const View& view, Image& image) {
  constexpr std::array kChannelsByColourType{1, 0, 3, 1, 2, 0, 4};
  constexpr std::uint64_t kLongestExif = 1 << 20;
  if (view.text(12, 4) != "IHDR") throw Damaged("it does not start with a header chunk");
  set_size(image, view.number(16, 4), view.number(20, 4));
  const std::uint64_t colour_type = view.number(25, 1);
  if (colour_type < 7) image.channels = kChannelsByColourType[colour_type];
  if (image.channels == 0) throw Damaged("its header states an unknown colour type");
  for (std::uint64_t offset = 8;;) {
    const std::uint64_t length = view.number(offset, 4);
    const std::string type = view.text(offset + 4, 4);
    view.require(offset, length + 12);
    if (type == "IEND") return;
    if (type == "IDAT" && view.ends_with("IEND\xae\x42\x60\x82")) return;
    if (type == "eXIf" && length < kLongestExif) {
      image.orientation = exif_orientation(view.text(offset + 8, length));
    }
    if (std::ranges::any_of(type, [](char letter) { return letter < 'A' || letter > 'z'; })) {
      throw Damaged("it holds an invalid chunk");
    }
    offset += length + 12;
  }
}

void read_gif(const View& view, Image& image) {
  const auto palette_bytes = [&](std::uint64_t flags_at) -> std::uint64_t {
    const std::uint64_t flags = view.number(flags_at, 1);
    return (flags & 0x80) != 0 ? 6U << (flags & 7) : 0;
  };
  set_size(image, view.number(6, 2), view.number(8, 2));
  image.channels = 3;
  bool has_frame = false;
  // Decoders do without the trailer once they have a frame.
  for (std::uint64_t offset = 13 + palette_bytes(10); !has_frame || offset != view.size();) {
    const std::uint64_t block = view.number(offset, 1);
    if (block != ',' && block != '!') break;
    has_frame = has_frame || block == ',';
    offset += block == ',' ? 11 + palette_bytes(offset + 9) : 2;
    while (const std::uint64_t length = view.number(offset++, 1)) offset += length;
  }
  if (!has_frame) throw Damaged("it holds no pixel data");
}

void read_bmp(const View& view, Image& image) {
  const bool is_os2 = view.number(14, 4) == 12;
  if (is_os2) {
    set_size(image, view.number(18, 2), view.number(20, 2));
  } else {
    // A negative height means that the top row comes first.
    const std::int64_t height = static_cast<std::int32_t>(view.number(22, 4));
    set_size(image, view.number(18, 4), std::abs(height));
  }
  const std::uint64_t bits = view.number(is_os2 ? 24 : 28, 2);
  image.channels = bits == 32 ? 4 : bits > 8 ? 3 : 1;
  const std::uint64_t compression = is_os2 ? 0 : view.number(30, 4);
  const std::uint64_t start = view.number(10, 4);
  const bool is_plain = compression == 0 || compression == 3;
  view.require(start, is_plain ? 1 : view.number(34, 4));
  const std::uint64_t row = (image.width * bits + 31) / 32 * 4;
  if (is_plain && row > (view.size() - start) / image.height) throw EndsEarly();
}

void read_tiff(const View& view, Image& image) {
  auto tags = tiff_tags(view);
  set_size(image, tags[256], tags[257]);
  image.channels = static_cast<int>(std::clamp<std::uint64_t>(tags[277], 1, 0xffff));
  image.orientation = orientation_in(tags);
  view.require(tags[273], tags[279]);  // The last strip.
  view.require(tags[324], tags[325]);  // The last tile.
}

void read_webp(const View& view, Image& image) {
  const std::string variant = view.text(12, 4);
  bool has_alpha = false;
  if (variant == "VP8 ") {
    set_size(image, view.number(26, 2) & 0x3fff, view.number(28, 2) & 0x3fff);
  } else if (variant == "VP8L") {
    const std::uint64_t bits = view.number(21, 4);
    set_size(image, (bits & 0x3fff) + 1, (bits >> 14 & 0x3fff) + 1);
    has_alpha = (bits >> 28 & 1) != 0;
  } else if (variant == "VP8X") {
    set_size(image, view.number(24, 3) + 1, view.number(27, 3) + 1);
    has_alpha = (view.number(20, 1) & 0x10) != 0;
  } else {
    throw Damaged("it holds no pixel data");
  }
  image.channels = has_alpha ? 4 : 3;
  view.require(8, view.number(4, 4));
}

// The size stays unknown: it depends on tiles, crops and turns.
void read_heif(const View& view) {
  bool has_items = false;
  bool has_data = false;
  for (std::uint64_t offset = 0; !has_items || !has_data;) {
    std::uint64_t length = view.number(offset, 4);
    if (length == 0) return;  // The box runs to the end of the file.
    if (length == 1) length = view.number(offset + 8, 8);
    if (length < 8) throw Damaged("it holds an invalid box");
    view.require(offset, length);
    const std::string type = view.text(offset + 4, 4);
    has_items = has_items || type == "meta" || type == "moov";
    has_data = has_data || type == "mdat";
    offset += length;
  }
}

}  // namespace

void read_image_header(const ImageBytes& bytes, Image& image) {
  const View little_endian{&bytes, false};
  const View big_endian{&bytes, true};
  try {
    switch (image.format) {
      case ImageFormat::kJpeg:
        read_jpeg(big_endian, image);
        break;
      case ImageFormat::kPng:
        read_png(big_endian, image);
        break;
      case ImageFormat::kGif:
        read_gif(little_endian, image);
        break;
      case ImageFormat::kBmp:
        read_bmp(little_endian, image);
        break;
      case ImageFormat::kTiff:
        read_tiff(little_endian, image);
        break;
      case ImageFormat::kWebp:
        read_webp(little_endian, image);
        break;
      case ImageFormat::kHeif:
        read_heif(big_endian);
        break;
      case ImageFormat::kUnknown:
        break;
    }
  } catch (const EndsEarly&) {
    image.is_truncated = true;
    image.damage = "it is cut short";
  } catch (const Damaged& error) {
    image.damage = error.what();
  }
}

}  // namespace whynan::formats
