#include "rules/checkpoint/save_name.h"

#include <cctype>
#include <charconv>

#include "base/text.h"
#include "rules/checkpoint/tensor_name.h"

namespace whynan::rules {
namespace {

struct Token {
  std::string_view text;
  bool is_number;
  bool is_glued;  // To the token before it.
};

std::vector<Token> tokens_of(std::string_view name) {
  std::vector<Token> tokens;
  const auto is_digit = [&](std::size_t at) {
    return at < name.size() && name[at] >= '0' && name[at] <= '9';
  };
  const auto is_letter = [&](std::size_t at) {
    return at < name.size() &&
           (std::isalpha(static_cast<unsigned char>(name[at])) || name[at] & 0x80);
  };
  for (std::size_t at = 0, last_end = std::string::npos; at < name.size();) {
    const std::size_t start = at;
    const bool is_number = is_digit(at);
    while (is_number ? is_digit(at) || (name.substr(at, 1) == "." && is_digit(at + 1))
                     : is_letter(at)) {
      ++at;
    }
    if (at == start) {
      ++at;
      continue;
    }
    tokens.push_back({name.substr(start, at - start), is_number, start == last_end});
    last_end = at;
  }
  return tokens;
}

bool is_part_or_format(std::string_view word) {
  return is_one_of(word,
                   {"model", "optimizer", "optim",   "opt",   "weights",     "state", "states",
                    "ema",   "scheduler", "pytorch", "index", "safetensors", "json",  "bin",
                    "pt",    "pth",       "tar",     "keras", "npz",         "onnx",  "pkl",
                    "gz",    "of",        "nan",     "inf"});
}

bool counts_steps(std::string_view word) {
  return is_one_of(word, {"step", "steps", "iter", "iteration", "it"});
}

bool counts_epochs(std::string_view word) {
  return is_one_of(word, {"epoch", "epochs", "ep", "e"});
}

bool counts_saves(std::string_view word) {
  return is_one_of(word, {"checkpoint", "ckpt", "snapshot"});
}

}  // namespace

SaveName::SaveName(std::string name) {
  name = lower_case(name);
  for (const std::string_view ending : {".h5", ".hdf5", ".ckpt"}) {
    if (name.ends_with(ending)) name.erase(name.rfind('.'));
  }
  const std::vector<Token> tokens = tokens_of(name);
  for (std::size_t at = 0; at < tokens.size(); ++at) {
    const auto& [text, is_number, is_glued] = tokens[at];
    const std::string_view before = at > 0 ? tokens[at - 1].text : "";
    if (!is_number) {
      if (is_part_or_format(text)) continue;
      const bool means_latest = is_one_of(text, {"last", "latest", "final"});
      is_latest = is_latest || means_latest;
      is_generic = is_generic && (means_latest || counts_saves(text) || text == "best");
      pattern += std::string(text) + ' ';
      continue;
    }
    std::int64_t value = 0;
    const auto parsed = std::from_chars(text.data(), text.data() + text.size(), value);
    const bool is_counted = counts_steps(before) || counts_epochs(before) || counts_saves(before);
    if (is_one_of(before, {"of", "rank", "shard", "consolidated"}) ||
        (at + 1 < tokens.size() && tokens[at + 1].text == "of")) {
      is_shard = true;
    } else if (is_one_of(before, {"fold", "seed", "run", "trial", "version", "exp", "lr", "bs"}) ||
               (is_glued && !is_counted && !is_part_or_format(before))) {
      // A score such as `acc0.91` changes from save to save.
      if (before == "lr" || text.find('.') == text.npos) pattern += std::string(text) + ' ';
    } else if (parsed.ec == std::errc{} && (is_counted || text.find('.') == text.npos)) {
      counters.push_back(value);
      counts_progress = counts_progress || is_counted;
      if (counts_steps(before)) step = value;
      if (counts_epochs(before)) epoch = value;
    }
  }
}

}  // namespace whynan::rules
