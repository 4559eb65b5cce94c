#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "whynan/stats.h"

namespace whynan {

using Shape = std::vector<std::int64_t>;

// Where an array is in its file.
struct ArrayName {
  std::string path{};  // "train.image". Empty for a file that is one array.
  // For an array in a list of samples. `path` leaves this index out.
  std::optional<std::int64_t> sample{};
  std::size_t key_at = 0;  // Where the last key begins in `path`. A key may hold dots itself.

  ArrayName child(std::string_view key) const;
  ArrayName item(std::int64_t index) const;
};

// A stored array of numbers. Its values are numbered from 0, in the order in which they come.
struct ArrayInfo {
  ArrayName name{};
  DType dtype = DType::kF32;
  Shape shape{};
  bool is_fortran = false;
  std::int64_t parts = 1;   // Values in one element: 2 for a complex number.
  bool is_literal = false;  // Python's own numbers.

  std::int64_t count() const;
  Shape position_of(std::int64_t value) const;
  // The index along the first axis, and along the second of two.
  std::int64_t row_of(std::int64_t value) const;
  std::int64_t column_of(std::int64_t value) const;
};

class ArraySink {
 public:
  virtual ~ArraySink() = default;
  // The next values, whole and in native byte order.
  virtual void add(std::string_view values) = 0;
  // Not called for an array that could not be read to its end.
  virtual void finish() = 0;
};

// What a reader hands the arrays of a file to. Several sinks may be open at once.
class ArrayVisitor {
 public:
  virtual ~ArrayVisitor() = default;
  virtual std::unique_ptr<ArraySink> open(ArrayInfo info) = 0;
  // For numbers that cannot be read. Text and dates are left out without a word.
  virtual void pass_over(const ArrayName& name, const std::string& why) = 0;

  // A pickle first gives the names and shapes of its arrays in its own order, tied ones too.
  virtual void expect(const ArrayInfo&) {}
  // For weights, a list is no list of samples, the order within a row does not matter, and the
  // checksums that PyTorch ignores are compared.
  virtual bool wants_weights() const { return false; }
};

}  // namespace whynan
