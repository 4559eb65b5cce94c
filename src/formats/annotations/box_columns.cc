#include "formats/annotations/box_columns.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/text.h"
#include "formats/image.h"
#include "io/read_error.h"

namespace whynan::formats::annotations {
namespace {

using Form = BoxColumns::Form;
using Names = std::initializer_list<const char*>;

struct Naming {
  Form form;
  std::array<const char*, 4> names;
};

constexpr std::array<Naming, 19> kNamings{{
    {Form::kCorners, {"xmin", "ymin", "xmax", "ymax"}},
    {Form::kCorners, {"minx", "miny", "maxx", "maxy"}},
    {Form::kCorners, {"x1", "y1", "x2", "y2"}},
    {Form::kCorners, {"x0", "y0", "x1", "y1"}},
    {Form::kCorners, {"xtl", "ytl", "xbr", "ybr"}},
    {Form::kCorners, {"left", "top", "right", "bottom"}},
    {Form::kCentreAndSize, {"cx", "cy", "w", "h"}},
    {Form::kCentreAndSize, {"cx", "cy", "width", "height"}},
    {Form::kCentreAndSize, {"xcenter", "ycenter", "w", "h"}},
    {Form::kCentreAndSize, {"xcenter", "ycenter", "width", "height"}},
    {Form::kCornerAndSize, {"x", "y", "w", "h"}},
    {Form::kCornerAndSize, {"xmin", "ymin", "w", "h"}},
    {Form::kCornerAndSize, {"x1", "y1", "w", "h"}},
    {Form::kCornerAndSize, {"left", "top", "w", "h"}},
    {Form::kCornerAndSize, {"x", "y", "width", "height"}},
    {Form::kCornerAndSize, {"xmin", "ymin", "width", "height"}},
    {Form::kCornerAndSize, {"x1", "y1", "width", "height"}},
    {Form::kCornerAndSize, {"x0", "y0", "width", "height"}},
    {Form::kCornerAndSize, {"left", "top", "width", "height"}},
}};

// The names of the columns, without case and punctuation: `X_min` is `xmin`.
class Header {
 public:
  explicit Header(const CsvDialect& dialect) {
    for (std::size_t i = 0; i < dialect.columns.size(); ++i) {
      std::string name = lower_case(dialect.columns[i].name);
      std::erase_if(name, [](char c) { return (c < 'a' || c > 'z') && (c < '0' || c > '9'); });
      unused_.emplace(std::move(name), i);
    }
  }

  bool has(const std::string& name) const { return unused_.contains(name); }

  std::optional<std::size_t> take(Names names) {
    for (const char* name : names) {
      if (const auto node = unused_.extract(name)) return node.mapped();
    }
    return {};
  }

  bool take_box(BoxColumns& columns) {
    for (const std::string prefix : {"bbox", "box", "bb", ""}) {
      if (has(prefix + "x3")) return false;  // The corners of a quadrilateral.
      for (const Naming& naming : kNamings) {
        if (!std::ranges::all_of(naming.names, [&](auto name) { return has(prefix + name); })) {
          continue;
        }
        columns.form = naming.form;
        for (std::size_t i = 0; i < naming.names.size(); ++i) {
          columns.box[i] = unused_.extract(prefix + naming.names[i]).mapped();
        }
        return true;
      }
    }
    return false;
  }

 private:
  std::map<std::string, std::size_t> unused_;
};

bool read_header(BoxColumns& columns) {
  Header header(columns.dialect);
  const auto image = header.take({"filename", "filepath", "file", "fname", "imagepath", "imagename",
                                  "imagefilename", "imagefile", "image", "imgpath", "imgname",
                                  "img", "path", "imageid", "imgid", "frame"});
  if (!image || !header.take_box(columns)) return false;
  columns.image = *image;
  columns.label = header.take({"class", "classname", "label", "labelname", "category", "classid",
                               "categoryid", "labels", "name"});
  columns.angle = header.take({"angle", "theta", "rotation", "rot", "angledeg", "anglerad"});
  columns.width = header.take({"imagewidth", "imgwidth", "imgw", "width"});
  columns.height = header.take({"imageheight", "imgheight", "imgh", "height"});
  return true;
}

struct Votes {
  std::size_t rows = 0;
  std::size_t images = 0;
  std::size_t boxes = 0;
  std::size_t normalised = 0;
};

Votes count_rows(std::string_view head, const BoxColumns& columns) {
  Votes votes;
  CsvReader reader(io::open_memory(head), columns.dialect);
  try {
    while (const CsvRow* row = reader.next()) {
      if (row->cells.size() != columns.dialect.columns.size()) continue;
      ++votes.rows;
      if (is_named_like_an_image(row->cells[columns.image].text)) ++votes.images;
      std::size_t numbers = 0;
      double largest = 0;
      for (const std::size_t column : columns.box) {
        const auto number = columns.dialect.number(row->cells[column].text, column);
        if (!number) continue;
        ++numbers;
        largest = std::max(largest, std::abs(number->value));
      }
      if (numbers < columns.box.size() || largest == 0) continue;
      ++votes.boxes;
      if (largest < 2) ++votes.normalised;
    }
  } catch (const io::ReadError&) {
    return votes;  // The head may end inside quotes.
  }
  return votes;
}

}  // namespace

Corners BoxColumns::corners_of(const std::array<double, 4>& cells) const {
  const auto [x, y, across, down] = cells;
  if (form == Form::kCorners) return cells;
  if (form == Form::kCornerAndSize) return {x, y, x + across, y + down};
  return {x - across / 2, y - down / 2, x + across / 2, y + down / 2};
}

std::array<double, 4> BoxColumns::cells_of(const Corners& corners) const {
  const auto [left, top, right, bottom] = corners;
  if (form == Form::kCorners) return corners;
  if (form == Form::kCornerAndSize) return {left, top, right - left, bottom - top};
  return {(left + right) / 2, (top + bottom) / 2, right - left, bottom - top};
}

std::optional<BoxColumns> find_box_columns(std::string_view head) {
  auto dialect = sniff_csv(head);
  if (!dialect) return {};
  BoxColumns columns{.dialect = std::move(*dialect)};
  const bool has_header = columns.dialect.has_header;
  if (has_header && !read_header(columns)) return {};
  if (!has_header) {
    // The form of keras-retinanet: path, x1, y1, x2, y2, class.
    if (columns.dialect.columns.size() != 6 || columns.dialect.columns[5].is_numeric) return {};
    columns.box = {1, 2, 3, 4};
    columns.label = 5;
  }
  const Votes votes = count_rows(head, columns);
  if (!has_header && (votes.images * 2 <= votes.rows || votes.boxes == 0)) return {};
  columns.is_normalised = votes.normalised * 2 > votes.boxes;
  // Fractions under the names x, y, w and h are as a rule YOLO's, which start from the centre.
  if (columns.is_normalised && columns.form == Form::kCornerAndSize &&
      lower_case(columns.dialect.columns[columns.box[0]].name) == "x") {
    columns.form = Form::kCentreAndSize;
  }
  return columns;
}

}  // namespace whynan::formats::annotations
