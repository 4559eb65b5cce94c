#include <nanobind/nanobind.h>
// Python.h must come first.
#include <frameobject.h>
#include <nanobind/typing.h>

#include <cstddef>
#include <unordered_map>
#include <utility>

#include "bindings.h"

namespace whynan::bindings {
namespace {

using namespace nb::literals;

// Finds the user's line behind a call. Python decides once for each code object whether it is the
// user's, and makes one site for each of its instructions.
class Sites {
 public:
  Sites(nb::object is_users, nb::object make_site)
      : is_users_(std::move(is_users)),
        make_site_(std::move(make_site)),
        offset_(nb::steal(PyUnicode_InternFromString("f_lasti"))) {}

  // Searches outwards from `start`, or from the caller's frame.
  nb::any find(nb::handle start) {
    if (!start.is_none() && !PyFrame_Check(start.ptr())) throw nb::type_error("expected a frame");
    nb::object frame = nb::borrow(start.is_none() ? as_object(PyEval_GetFrame()) : start.ptr());
    if (codes_.size() > kMostCodes) clear();
    for (; frame.is_valid(); frame = nb::steal(as_object(PyFrame_GetBack(as_frame(frame))))) {
      const nb::object code = nb::steal(as_object(PyFrame_GetCode(as_frame(frame))));
      auto known = codes_.find(code.ptr());
      if (known == codes_.end()) {
        Code seen{code, nb::cast<bool>(is_users_(code))};
        known = codes_.emplace(code.ptr(), std::move(seen)).first;
      }
      if (!known->second.is_users) continue;
      const nb::dict sites = known->second.sites;
      const nb::object offset = frame.attr(offset_);
      if (!sites.contains(offset)) sites[offset] = make_site_(frame);
      return nb::borrow<nb::any>(sites[offset]);
    }
    return nb::borrow<nb::any>(nb::none());
  }

  void clear() { std::exchange(codes_, {}); }

 private:
  // A program may compile new code without end.
  static constexpr std::size_t kMostCodes = 1 << 14;

  struct Code {
    nb::object code;  // Held, so that its address stays its own.
    bool is_users = false;
    nb::dict sites{};
  };

  static PyObject* as_object(void* object) { return static_cast<PyObject*>(object); }
  static PyFrameObject* as_frame(nb::handle frame) {
    return reinterpret_cast<PyFrameObject*>(frame.ptr());
  }

  nb::object is_users_, make_site_, offset_;
  std::unordered_map<PyObject*, Code> codes_;
};

}  // namespace

void bind_sites(nb::module_& m) {
  nb::class_<Sites>(m, "Sites")
      .def(nb::init<nb::object, nb::object>(), "is_users"_a, "make_site"_a)
      .def("find", &Sites::find, "frame"_a = nb::none())
      .def("clear", &Sites::clear);
}

}  // namespace whynan::bindings
