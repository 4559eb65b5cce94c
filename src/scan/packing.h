#pragma once

#include <cereal/archives/binary.hpp>
#include <cereal/types/array.hpp>
#include <cereal/types/map.hpp>
#include <cereal/types/memory.hpp>
#include <cereal/types/optional.hpp>
#include <cereal/types/set.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/tuple.hpp>
#include <cereal/types/utility.hpp>
#include <cereal/types/variant.hpp>
#include <cereal/types/vector.hpp>

#include <concepts>
#include <filesystem>
#include <string>
#include <tuple>
#include <type_traits>

#include "rules/catalog.h"

// Teaches cereal the scan's structs, for messages between two processes of one version of whynan.
// It finds a struct's members by itself, so one that is added later cannot be forgotten; the Boost
// of Debian 12 has no PFR to do so. A class with private members offers them through `members()`.
namespace whynan::scan::packing {

struct AnyMember {
  template <class T>
  operator T() const;  // NOLINT(google-explicit-constructor)
};

template <class T, class... Members>
consteval std::size_t member_count() {
  if constexpr (requires { T{Members{}..., AnyMember{}}; }) {
    return member_count<T, Members..., AnyMember>();
  } else {
    return sizeof...(Members);
  }
}

template <class T>
auto members_of(T& value) {
  constexpr std::size_t kCount = member_count<T>();
  // NOLINTBEGIN(bugprone-macro-parentheses)
#define WHYNAN_MEMBERS(count, ...) \
  if constexpr (kCount == count) { \
    auto& [__VA_ARGS__] = value;   \
    return std::tie(__VA_ARGS__);  \
  }
  // NOLINTEND(bugprone-macro-parentheses)
  WHYNAN_MEMBERS(1, a)
  WHYNAN_MEMBERS(2, a, b)
  WHYNAN_MEMBERS(3, a, b, c)
  WHYNAN_MEMBERS(4, a, b, c, d)
  WHYNAN_MEMBERS(5, a, b, c, d, e)
  WHYNAN_MEMBERS(6, a, b, c, d, e, f)
  WHYNAN_MEMBERS(7, a, b, c, d, e, f, g)
  WHYNAN_MEMBERS(8, a, b, c, d, e, f, g, h)
  WHYNAN_MEMBERS(9, a, b, c, d, e, f, g, h, i)
  WHYNAN_MEMBERS(10, a, b, c, d, e, f, g, h, i, j)
  WHYNAN_MEMBERS(11, a, b, c, d, e, f, g, h, i, j, k)
  WHYNAN_MEMBERS(12, a, b, c, d, e, f, g, h, i, j, k, l)
  WHYNAN_MEMBERS(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  WHYNAN_MEMBERS(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  WHYNAN_MEMBERS(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  WHYNAN_MEMBERS(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
  WHYNAN_MEMBERS(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
  WHYNAN_MEMBERS(18, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
  WHYNAN_MEMBERS(19, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s)
  WHYNAN_MEMBERS(20, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t)
#undef WHYNAN_MEMBERS
}

template <class Archive, class Member>
void carry(Archive& archive, Member& member) {
  archive(member);
}

// A rule travels as its id, since each process has it at another address.
template <class Archive>
void carry(Archive& archive, const Rule*& rule) {
  std::string id(rule ? rule->id : "");
  archive(id);
  if constexpr (Archive::is_loading::value) rule = rules::rule_with_id(id);
}

}  // namespace whynan::scan::packing

namespace cereal {

// `std::array` is an aggregate too, and cereal knows it.
template <class Archive, class T>
  requires(std::is_class_v<T> && std::is_aggregate_v<T> && !std::is_empty_v<T> &&
           !requires { std::tuple_size<T>::value; })
void serialize(Archive& archive, T& value) {
  using whynan::scan::packing::carry;
  std::apply([&](auto&... members) { (carry(archive, members), ...); },
             whynan::scan::packing::members_of(value));
}

template <class Archive, class T>
  requires requires(T value) { value.members(); }
void serialize(Archive& archive, T& value) {
  std::apply(archive, value.members());
}

// A string converts to a path, and must not come here.
template <class Archive, std::same_as<std::filesystem::path> Path>
void save(Archive& archive, const Path& path) {
  archive(path.native());
}

template <class Archive>
void load(Archive& archive, std::filesystem::path& path) {
  std::string text;
  archive(text);
  path = text;
}

}  // namespace cereal
