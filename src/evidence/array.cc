#include "evidence/array.h"

namespace whynan {
namespace {

constexpr std::size_t kLongestPath = 300;

std::int64_t elements_in(const Shape& shape) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) count *= size;
  return count;
}

}  // namespace

ArrayName ArrayName::child(std::string_view key) const {
  if (path.size() > kLongestPath) return *this;
  return {path + (path.empty() ? "" : ".") + std::string(key), sample,
          path.empty() ? 0 : path.size() + 1};
}

ArrayName ArrayName::item(std::int64_t index) const {
  if (path.size() > kLongestPath) return *this;
  return {path + '[' + std::to_string(index) + ']', sample, key_at};
}

std::int64_t ArrayInfo::count() const { return elements_in(shape) * parts; }

Shape ArrayInfo::position_of(std::int64_t value) const {
  Shape position(shape.size());
  std::int64_t rest = value / parts;
  for (std::size_t step = 0; step < shape.size(); ++step) {
    const std::size_t axis = is_fortran ? step : shape.size() - 1 - step;
    position[axis] = rest % shape[axis];
    rest /= shape[axis];
  }
  return position;
}

std::int64_t ArrayInfo::row_of(std::int64_t value) const {
  if (shape.empty()) return 0;
  return is_fortran ? value / parts % shape[0] : value / (count() / shape[0]);
}

std::int64_t ArrayInfo::column_of(std::int64_t value) const {
  if (shape.size() != 2) return 0;
  return is_fortran ? value / parts / shape[0] : value / parts % shape[1];
}

}  // namespace whynan
