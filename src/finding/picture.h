#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

// What a report can draw. These hold the figures; `src/report` decides how they look.
namespace whynan {

struct CurvePicture {
  std::string title{};                          // "loss"
  std::string unit = "step";                    // What the first number of a point counts.
  std::vector<std::array<double, 2>> points{};  // In order. A value may be NaN or infinite.
  std::optional<double> onset{};                // Where the trouble began.
};

// The magnitudes of each layer, against those that a type can hold.
struct RangePicture {
  struct Layer {
    std::string name{};
    double smallest = 0;  // Above 0, or NaN if all values are 0.
    double largest = 0;
  };

  std::string type{};  // "float16"
  double smallest = 0;
  double largest = 0;
  std::vector<Layer> layers{};
};

struct BoxPicture {
  struct Frame {
    std::array<double, 4> corners{};  // xmin, ymin, xmax, ymax, in pixels.
    std::string label{};
    bool is_guilty = false;
  };

  std::string title{};
  double width = 0;
  double height = 0;
  std::vector<Frame> frames{};
  // The image's own file, or the record file that embeds it. It is read only for a page.
  std::string file{};
  std::optional<std::int64_t> record{};
  std::string image{};  // Its encoded bytes, once read.
};

using Picture = std::variant<CurvePicture, RangePicture, BoxPicture>;

}  // namespace whynan
