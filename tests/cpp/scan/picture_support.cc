#include "scan/picture_support.h"

#include <spng.h>

#include <array>
#include <cstdio>
#include <cstdlib>

// It needs <cstdio> first.
#include <jpeglib.h>

namespace whynan::testing {
namespace {

constexpr std::size_t kWidth = 64;
constexpr std::size_t kHeight = 48;

std::string take(void* bytes, std::size_t size) {
  std::string copy(static_cast<const char*>(bytes), size);
  std::free(bytes);
  return copy;
}

}  // namespace

std::string jpeg_picture(bool is_flat) {
  jpeg_compress_struct jpeg{};
  jpeg_error_mgr errors{};
  jpeg.err = jpeg_std_error(&errors);
  jpeg_create_compress(&jpeg);
  unsigned char* bytes = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&jpeg, &bytes, &size);
  jpeg.image_width = kWidth;
  jpeg.image_height = kHeight;
  jpeg.input_components = 1;
  jpeg.in_color_space = JCS_GRAYSCALE;
  jpeg_set_defaults(&jpeg);
  jpeg_start_compress(&jpeg, TRUE);
  for (std::size_t y = 0; y < kHeight; ++y) {
    std::array<JSAMPLE, kWidth> row{};
    for (std::size_t x = 0; x < kWidth && !is_flat; ++x) row[x] = x * x * (y + 7) % 251;
    JSAMPROW start = row.data();
    jpeg_write_scanlines(&jpeg, &start, 1);
  }
  jpeg_finish_compress(&jpeg);
  jpeg_destroy_compress(&jpeg);
  return take(bytes, size);
}

std::string png_picture(const std::vector<std::uint16_t>& values, PngStyle style) {
  std::string pixels;
  for (std::size_t i = 0; i < kWidth * kHeight; ++i) {
    const std::uint16_t& value = values[i % values.size()];
    if (style.depth == 16) {
      pixels.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else {
      pixels.push_back(static_cast<char>(value));
    }
  }
  spng_ctx* png = spng_ctx_new(SPNG_CTX_ENCODER);
  spng_set_option(png, SPNG_ENCODE_TO_BUFFER, 1);
  spng_ihdr header{.width = kWidth, .height = kHeight, .bit_depth = style.depth};
  header.color_type = style.has_palette ? SPNG_COLOR_TYPE_INDEXED : SPNG_COLOR_TYPE_GRAYSCALE;
  header.interlace_method = style.is_interlaced ? 1 : 0;
  spng_set_ihdr(png, &header);
  spng_plte palette{.n_entries = 256};
  for (spng_plte_entry& entry : palette.entries) entry = {.red = 200, .green = 100, .blue = 50};
  if (style.has_palette) spng_set_plte(png, &palette);
  spng_encode_image(png, pixels.data(), pixels.size(), SPNG_FMT_PNG, SPNG_ENCODE_FINALIZE);
  std::size_t size = 0;
  int error = 0;
  void* bytes = spng_get_png_buffer(png, &size, &error);
  spng_ctx_free(png);
  return take(bytes, size);
}

}  // namespace whynan::testing
