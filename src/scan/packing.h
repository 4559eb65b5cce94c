#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>

// Plain data as bytes, between two processes of one version of whynan. It finds a struct's members
// by itself, so one that is added later cannot be forgotten; the libraries that Debian 12 has need
// each member listed. A class with private members offers them through `members()`.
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

template <class T, template <class...> class Template>
inline constexpr bool kIs = false;
template <template <class...> class Template, class... Arguments>
inline constexpr bool kIs<Template<Arguments...>, Template> = true;

template <class T>
concept TupleLike = requires { std::tuple_size<T>::value; };

class Packer {
 public:
  template <class T>
  void put(const T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (std::is_same_v<T, std::string>) {
      put(value.size());
      bytes_ += value;
    } else if constexpr (std::is_same_v<T, std::filesystem::path>) {
      put(value.native());
    } else if constexpr (kIs<T, std::optional> || kIs<T, std::shared_ptr>) {
      put(static_cast<bool>(value));
      if (value) put(*value);
    } else if constexpr (kIs<T, std::variant>) {
      put(value.index());
      std::visit([&](const auto& held) { put(held); }, value);
    } else if constexpr (TupleLike<T>) {
      std::apply([&](const auto&... parts) { (put(parts), ...); }, value);
    } else if constexpr (requires { value.begin(); }) {
      put(value.size());
      for (const auto& element : value) put(element);
    } else if constexpr (std::is_aggregate_v<T>) {
      put(members_of(const_cast<T&>(value)));
    } else {
      put(const_cast<T&>(value).members());
    }
  }

  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

// Throws `std::runtime_error` for bytes that end too soon.
class Unpacker {
 public:
  explicit Unpacker(std::string_view bytes) : rest_(bytes) {}

  template <class T>
  T next() {
    T value{};
    fill(value);
    return value;
  }

 private:
  std::string_view take(std::size_t count) {
    if (count > rest_.size()) throw std::runtime_error("a message from the cluster is cut short");
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  template <class Tuple>
  void fill_each(Tuple&& parts) {
    std::apply([&](auto&... part) { (fill(part), ...); }, std::forward<Tuple>(parts));
  }

  template <class... Kinds>
  void fill_variant(std::variant<Kinds...>& value) {
    std::size_t before = next<std::size_t>();
    ((before-- == 0 ? fill(value.template emplace<Kinds>()) : void()), ...);
  }

  template <class T>
  void fill(T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    } else if constexpr (std::is_same_v<T, std::string>) {
      value = take(next<std::size_t>());
    } else if constexpr (std::is_same_v<T, std::filesystem::path>) {
      value = next<std::string>();
    } else if constexpr (kIs<T, std::optional>) {
      value = next<bool>() ? T(next<typename T::value_type>()) : std::nullopt;
    } else if constexpr (kIs<T, std::shared_ptr>) {
      using Held = std::remove_const_t<typename T::element_type>;
      value = next<bool>() ? std::make_shared<Held>(next<Held>()) : nullptr;
    } else if constexpr (kIs<T, std::variant>) {
      fill_variant(value);
    } else if constexpr (TupleLike<T>) {
      fill_each(value);
    } else if constexpr (requires { value.begin(); }) {
      fill_container(value);
    } else if constexpr (std::is_aggregate_v<T>) {
      fill_each(members_of(value));
    } else {
      fill_each(value.members());
    }
  }

  template <class T>
  void fill_container(T& value) {
    value.clear();
    for (auto left = next<std::size_t>(); left > 0; --left) {
      if constexpr (requires { typename T::mapped_type; }) {
        fill(value[next<typename T::key_type>()]);
      } else {
        value.insert(value.end(), next<typename T::value_type>());
      }
    }
  }

  std::string_view rest_;
};

}  // namespace whynan::scan::packing
