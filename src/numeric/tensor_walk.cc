#include "numeric/tensor_walk.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <utility>

#include "numeric/dtype.h"

namespace whynan {
namespace {

// Shorter rows are cheaper to pack together than to give to a kernel one by one.
constexpr std::int64_t kShortestLentRowBytes = 1024;

[[noreturn]] void reject(const char* reason) {
  throw std::invalid_argument(std::string("malformed tensor: ") + reason);
}

[[noreturn]] void reject_size(std::size_t axis, std::int64_t size) {
  reject(("axis " + std::to_string(axis) + " has size " + std::to_string(size)).c_str());
}

[[noreturn]] void reject_rank(const TensorView& tensor) {
  reject(("expected " + std::to_string(tensor.shape.size()) + " strides, found " +
          std::to_string(tensor.strides.size()))
             .c_str());
}

// Ensures that no byte offset within the (non-empty) tensor overflows.
void check_extent(const TensorView& tensor, std::int64_t count, std::int64_t width) {
  std::int64_t extent = tensor.strides.empty() ? count : 1;
  bool overflow = false;
  for (std::size_t i = 0; i < tensor.strides.size(); ++i) {
    const std::int64_t steps = tensor.shape[i] - 1;
    const std::int64_t stride = tensor.strides[i];
    std::int64_t reach = 0;
    overflow |= __builtin_mul_overflow(stride, stride < 0 ? -steps : steps, &reach);
    overflow |= __builtin_add_overflow(extent, reach, &extent);
  }
  if (overflow || __builtin_mul_overflow(extent, width, &extent)) {
    reject("it spans more bytes than an address can reach");
  }
}

template <std::int64_t kWidth>
void gather(const std::byte* from, std::int64_t stride, std::int64_t count, std::byte* to) {
  for (std::int64_t i = 0; i < count; ++i) std::memcpy(to + i * kWidth, from + i * stride, kWidth);
}

void pack(const std::byte* from, std::int64_t stride, std::int64_t count, std::int64_t width,
          std::byte* to) {
  if (stride == width) {
    std::memcpy(to, from, static_cast<std::size_t>(count * width));
  } else if (width == 8) {
    gather<8>(from, stride, count, to);
  } else if (width == 4) {
    gather<4>(from, stride, count, to);
  } else if (width == 2) {
    gather<2>(from, stride, count, to);
  } else {
    gather<1>(from, stride, count, to);
  }
}

}  // namespace

std::int64_t checked_count(const TensorView& tensor) {
  const auto width = static_cast<std::int64_t>(size_of(tensor.dtype));
  if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size()) reject_rank(tensor);
  std::int64_t count = 1;
  bool empty = false;
  bool overflow = false;
  for (std::size_t i = 0; i < tensor.shape.size(); ++i) {
    if (tensor.shape[i] < 0) reject_size(i, tensor.shape[i]);
    empty |= tensor.shape[i] == 0;
    overflow |= __builtin_mul_overflow(count, tensor.shape[i], &count);
  }
  if (empty) return 0;
  if (overflow) reject("its number of elements does not fit int64");
  if (tensor.data == nullptr) reject("it has elements but its data is null");
  check_extent(tensor, count, width);
  return count;
}

TensorWalk::TensorWalk(const TensorView& tensor, Order order)
    : count_(checked_count(tensor)),
      width_(static_cast<std::int64_t>(size_of(tensor.dtype))),
      row_(static_cast<const std::byte*>(tensor.data)) {
  if (count_ == 0) return;
  if (!tensor.strides.empty()) {
    collect_axes(tensor);
    if (order == Order::kMemory) sort_axes_by_stride();
    merge_axes();
  }
  if (rank_ == 0) axes_[rank_++] = {tensor.strides.empty() ? count_ : 1, width_, 0};
  rows_left_ = 1;
  for (std::size_t i = 1; i < rank_; ++i) rows_left_ *= axes_[i].size;
}

void TensorWalk::collect_axes(const TensorView& tensor) {
  for (std::size_t i = tensor.shape.size(); i-- > 0;) {
    if (tensor.strides[i] == 0) {
      repeats_ *= tensor.shape[i];
    } else if (tensor.shape[i] > 1) {
      axes_[rank_++] = {tensor.shape[i], tensor.strides[i] * width_, 0};
    }
  }
}

void TensorWalk::sort_axes_by_stride() {
  for (std::size_t i = 0; i < rank_; ++i) {
    if (axes_[i].stride < 0) {
      row_ += (axes_[i].size - 1) * axes_[i].stride;
      axes_[i].stride = -axes_[i].stride;
      is_row_major_ = false;
    }
    for (std::size_t j = i; j > 0 && axes_[j].stride < axes_[j - 1].stride; --j) {
      std::swap(axes_[j], axes_[j - 1]);
      is_row_major_ = false;
    }
  }
}

// An axis that steps over exactly the whole of the one inside it only makes that one longer.
void TensorWalk::merge_axes() {
  if (rank_ == 0) return;
  std::size_t last = 0;
  for (std::size_t i = 1; i < rank_; ++i) {
    std::int64_t whole = 0;
    if (!__builtin_mul_overflow(axes_[last].size, axes_[last].stride, &whole) &&
        whole == axes_[i].stride) {
      axes_[last].size *= axes_[i].size;
    } else {
      axes_[++last] = axes_[i];
    }
  }
  rank_ = last + 1;
}

Run TensorWalk::read_run() {
  Axis& inner = axes_[0];
  const bool aligned = (reinterpret_cast<std::uintptr_t>(row_) & (width_ - 1)) == 0;
  if (aligned && inner.stride == width_ &&
      (rank_ == 1 || inner.size * width_ >= kShortestLentRowBytes)) {
    const Run run{row_, static_cast<std::size_t>(inner.size)};
    next_row();
    return run;
  }

  const std::int64_t capacity = std::ssize(buffer_) / width_;
  std::int64_t filled = 0;
  while (filled < capacity && rows_left_ > 0) {
    const std::int64_t count = std::min(capacity - filled, inner.size - inner.index);
    pack(row_ + inner.index * inner.stride, inner.stride, count, width_,
         buffer_.data() + filled * width_);
    filled += count;
    inner.index += count;
    if (inner.index == inner.size) next_row();
  }
  return {buffer_.data(), static_cast<std::size_t>(filled)};
}

void TensorWalk::next_row() {
  --rows_left_;
  axes_[0].index = 0;
  for (std::size_t i = 1; i < rank_; ++i) {
    Axis& axis = axes_[i];
    if (++axis.index < axis.size) {
      row_ += axis.stride;
      return;
    }
    row_ -= (axis.size - 1) * axis.stride;
    axis.index = 0;
  }
}

std::int64_t position_of_visit(const TensorView& tensor, std::int64_t index) {
  if (tensor.strides.empty()) return index;
  std::int64_t position = 0;
  std::int64_t step = 1;
  for (std::size_t i = tensor.shape.size(); i-- > 0;) {
    if (tensor.strides[i] != 0) {
      position += index % tensor.shape[i] * step;
      index /= tensor.shape[i];
    }
    step *= tensor.shape[i];
  }
  return position;
}

}  // namespace whynan
