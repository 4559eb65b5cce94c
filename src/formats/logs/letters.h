#pragma once

// ASCII classes that inline, which those of <cctype> do not.
namespace whynan::formats {

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
constexpr bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }
constexpr bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
constexpr bool is_letter(char c) { return is_lower(static_cast<char>(c | 0x20)); }
constexpr char lowered(char c) { return is_upper(c) ? static_cast<char>(c | 0x20) : c; }

}  // namespace whynan::formats
