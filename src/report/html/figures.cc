#include "report/html/figures.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <string_view>

#include "report/curve_scale.h"
#include "report/html/markup.h"

namespace whynan::report {
namespace {

std::string figure(std::string_view kind, std::string_view caption, std::string_view content) {
  return fmt::format("<figure class=\"{}\"><figcaption>{}</figcaption>\n{}</figure>\n", kind,
                     escaped(caption), content);
}

// The plot's box, in a drawing of 400 by 200.
constexpr double kLeft = 76;
constexpr double kRight = 390;
constexpr double kTop = 22;
constexpr double kBottom = 174;

std::string draw(const CurvePicture& curve) {
  if (curve.points.size() < 2) return "";
  const CurveScale scale(curve);
  const double first = curve.points.front()[0];
  const double last = curve.points.back()[0];
  const auto x_of = [&](double step) {
    return std::lerp(kLeft, kRight,
                     last > first ? std::clamp((step - first) / (last - first), 0.0, 1.0) : 1);
  };

  std::string svg;
  for (const double share : {0.0, 0.5, 1.0}) {
    svg += fmt::format(
        R"(<path class="grid" d="M{0} {1}H{2}"/><text x="{3}" y="{4}" text-anchor="end">{5:.3g}</text>)",
        kLeft, std::lerp(kBottom, kTop, share), kRight, kLeft - 6,
        std::lerp(kBottom, kTop, share) + 4, scale.value_at(share));
  }
  svg += fmt::format(
      R"(<text x="{0}" y="{2}">{3} {4:.10g}</text><text x="{1}" y="{2}" text-anchor="end">{5:.10g}</text>)",
      kLeft, kRight, kBottom + 18, escaped(curve.unit), first, last);

  std::string line;
  std::string gaps;
  bool is_pen_down = false;
  for (const auto& [step, value] : curve.points) {
    if (std::isfinite(value)) {
      // `h0` makes a dot of a point that stands alone.
      line += fmt::format("{}{:.1f} {:.1f}{}", is_pen_down ? 'L' : 'M', x_of(step),
                          std::lerp(kBottom, kTop, scale.share_of(value)), is_pen_down ? "" : "h0");
    } else {
      gaps += fmt::format("M{:.1f} {}l7 7m0 -7l-7 7", x_of(step) - 3.5, kTop - 3.5);
    }
    is_pen_down = std::isfinite(value);
  }
  if (curve.onset) {
    const double x = x_of(*curve.onset);
    svg += fmt::format(
        R"(<path class="onset" d="M{0:.1f} {1}V{2}"/><text class="onset" x="{0:.1f}" y="12" text-anchor="{3}">began at {4} {5:.10g}</text>)",
        x, kTop - 6, kBottom, x > (kLeft + kRight) / 2 ? "end" : "start", escaped(curve.unit),
        *curve.onset);
  }
  svg += fmt::format(R"(<path class="line" d="{}"/><path class="gap" d="{}"/>)", line, gaps);
  const std::string caption =
      fmt::format("{}{}{}", curve.title, scale.is_logarithmic() ? ", log scale" : "",
                  gaps.empty() ? "" : "; ✕ is NaN or infinite");
  return figure("curve", caption,
                fmt::format(R"(<svg viewBox="0 0 400 200" role="img" aria-label="{}">{}</svg>)",
                            escaped(caption), svg));
}

std::string draw(const RangePicture& ranges) {
  constexpr std::size_t kLayersUnfolded = 40;
  if (ranges.layers.empty()) return "";
  // Decades beyond each limit of the type.
  constexpr double kMargin = 4;
  const double low = std::log10(ranges.smallest) - kMargin;
  const double high = std::log10(ranges.largest) + kMargin;
  const auto percent = [&](double value) {
    return value > 0 ? std::clamp((std::log10(value) - low) / (high - low), 0.0, 1.0) * 100 : 0;
  };
  std::string rows;
  for (const RangePicture::Layer& layer : ranges.layers) {
    const double left = percent(layer.smallest);
    const bool breaks =
        layer.largest > ranges.largest || (layer.largest > 0 && layer.largest < ranges.smallest);
    rows += fmt::format(
        R"(<div{}><span>{}</span><span class="track"><i style="left:{:.1f}%;width:{:.1f}%"></i></span><span>{:.3g}</span></div>)"
        "\n",
        breaks ? R"( class="breaks")" : "", escaped(layer.name), left,
        std::max(0.0, percent(layer.largest) - left), layer.largest);
  }
  return figure(
      "ranges",
      fmt::format(
          "Each layer's magnitudes, and its largest. The band is what {} holds: {:.3g} to {:.5g}.",
          ranges.type, ranges.smallest, ranges.largest),
      fmt::format(R"(<div class="rows{}" style="--from:{:.1f}%;--to:{:.1f}%">{}</div>)",
                  ranges.layers.size() > kLayersUnfolded ? " long" : "", percent(ranges.smallest),
                  percent(ranges.largest), rows));
}

std::string base64(std::string_view bytes) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  for (std::size_t start = 0; start < bytes.size(); start += 3) {
    const std::string_view group = bytes.substr(start, 3);
    unsigned bits = 0;
    for (std::size_t i = 0; i < 3; ++i) {
      bits = bits << 8 | (i < group.size() ? static_cast<unsigned char>(group[i]) : 0U);
    }
    for (std::size_t i = 0; i < 4; ++i) {
      text += i <= group.size() ? kDigits[bits >> (18 - 6 * i) & 63] : '=';
    }
  }
  return text;
}

std::string draw(const BoxPicture& boxes) {
  const double width = boxes.width;
  const double height = boxes.height;
  if (std::isnan(width + height) || width <= 0 || height <= 0) return "";
  // Wide enough to show a box that leaves the image.
  const double margin = std::max(width, height) * 0.08;
  std::string svg = fmt::format(R"(<rect class="canvas" width="{}" height="{}"/>)", width, height);
  if (!boxes.image.empty()) {
    // Browsers tell raster formats by their content.
    svg += fmt::format(
        R"(<image width="{}" height="{}" preserveAspectRatio="none" href="data:image/png;base64,{}"/>)",
        width, height, base64(boxes.image));
  }
  for (const bool is_guilty : {false, true}) {
    for (const BoxPicture::Frame& frame : boxes.frames) {
      const auto is_finite = [](double corner) { return std::isfinite(corner); };
      if (frame.is_guilty != is_guilty || !std::ranges::all_of(frame.corners, is_finite)) continue;
      const auto within = [&](std::size_t i, double size) {
        return std::clamp(frame.corners.at(i), -margin * 0.9, size + margin * 0.9);
      };
      const double x0 = within(0, width);
      const double y0 = within(1, height);
      const double y1 = within(3, height);
      svg += fmt::format(
          R"(<g class="{}"><path d="M{:.6g} {:.6g}H{:.6g}V{:.6g}H{:.6g}Z"/><title>{}</title></g>)",
          is_guilty ? "guilty" : "box", x0, y0, within(2, width), y1, x0, escaped(frame.label));
    }
  }
  const bool has_guilty = std::ranges::any_of(boxes.frames, &BoxPicture::Frame::is_guilty);
  return figure(
      "boxes", boxes.title + (has_guilty ? "; the thick red box is at fault" : ""),
      fmt::format(
          R"(<svg viewBox="{0:.6g} {0:.6g} {1:.6g} {2:.6g}" role="img" aria-label="{3}">{4}</svg>)",
          -margin, width + 2 * margin, height + 2 * margin, escaped(boxes.title), svg));
}

}  // namespace

std::string figure_of(const Picture& picture) {
  return std::visit([](const auto& held) { return draw(held); }, picture);
}

}  // namespace whynan::report
