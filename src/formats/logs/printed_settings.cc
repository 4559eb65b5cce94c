#include "formats/logs/printed_settings.h"

#include <algorithm>
#include <cctype>

#include "base/text.h"
#include "evidence/settings.h"
#include "evidence/setup.h"
#include "formats/logs/quoted_line.h"

namespace whynan::formats {
namespace {

constexpr std::size_t kNone = std::string_view::npos;
constexpr std::int64_t kLastLine = 3000;
constexpr std::size_t kLongestLine = 32'000;
constexpr std::size_t kLongestValue = 300;

bool is_in_key(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '-' || c == '.';
}

// Empty if the key and its value do not tell.
std::string precision_of(std::string_view name, const std::string& value) {
  const std::string word = lower_case(value);
  if (is_one_of(name, {"fp16", "amp", "use_amp", "half", "bf16"})) {
    if (!is_one_of(word, {"true", "1"})) return "";
    return name == "bf16" ? "bfloat16" : "float16";
  }
  if (!is_one_of(name, {"dtype", "torch_dtype", "params_dtype", "precision", "mixed_precision"})) {
    return "";
  }
  if (contains_any(word, {"bf16", "bfloat16"})) return "bfloat16";
  if (contains_any(word, {"fp16", "float16"}) || word == "16" || word.starts_with("16-")) {
    return "float16";
  }
  return is_one_of(word, {"fp32", "float32", "32", "32-true"}) ? "float32" : "";
}

// Empty for a setting that nothing asks for.
std::string_view common_name(std::string_view name, const std::string& value) {
  if (is_one_of(name, {"shuffle", "train_dir", "model_dir"})) return name;
  if (is_one_of(name, {"optimizer", "optim", "opt"})) return "optimizer";
  if (name.starts_with("resume") || is_one_of(name, {"auto_resume", "ckpt_path"})) {
    return is_one_of(lower_case(value), {"none", "null", "false"}) ? "" : "resume";
  }
  if (!parse_number(value)) return "";
  if (is_rate_key(name)) return "learning_rate";
  if (is_batch_key(name)) return "batch_size";
  if (is_class_count_key(name)) return "num_classes";
  if (is_one_of(name, {"world_size", "nproc_per_node", "num_gpus", "gpus"})) return "world_size";
  if (is_accumulation_key(name)) return "accumulation";
  return is_one_of(name, {"seed", "max_num_instances", "gt_mask_size"}) ? name : "";
}

void add(std::string_view name, std::string value, Source source,
         std::vector<LoggedSetting>& settings) {
  if (name.empty() || std::ranges::count(settings, name, &LoggedSetting::name) > 0) return;
  settings.push_back({std::string(name), std::move(value), std::move(source)});
}

// Where the value starts, after `=`, `:`, Megatron's row of dots, or the blank behind a flag.
std::size_t value_after(std::string_view text, std::size_t at, bool is_flag) {
  const std::size_t sign = text.find_first_not_of("'\" ", at);
  if (sign == kNone) return kNone;
  if (text.substr(sign).starts_with("...")) {
    return text.find_first_not_of(' ', text.find_first_not_of('.', sign));
  }
  if (text[sign] == '=' || text[sign] == ':') return text.find_first_not_of("'\" ", sign + 1);
  return is_flag && text[sign] != '-' ? sign : kNone;
}

void read_pairs(const LogLine& line, std::vector<LoggedSetting>& settings) {
  const std::string_view text = line.text;
  for (std::size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
    end = begin;
    while (end < text.size() && is_in_key(text[end])) ++end;
    std::string_view key = text.substr(begin, end - begin);
    const bool is_flag = key.starts_with("--");
    if (is_flag) key.remove_prefix(2);
    if (key.size() < 2) continue;
    const std::size_t start = value_after(text, end, is_flag);
    if (start == kNone && !is_flag) continue;
    const std::size_t stop =
        start == kNone ? end : std::min(text.find_first_of(" \t,)}]'\"", start), text.size());
    const std::string value(
        start == kNone ? "true" : text.substr(start, std::min(stop - start, kLongestValue)));
    if (value.empty()) continue;
    const std::string name = plain_name(key);
    if (std::string precision = precision_of(name, value); !precision.empty()) {
      add("precision", std::move(precision), quote_line(line, begin, stop), settings);
    } else if (const std::string_view common = common_name(name, value); !common.empty()) {
      add(common, value, quote_line(line, begin, stop), settings);
    }
  }
}

void read_sentences(const LogLine& line, std::vector<LoggedSetting>& settings) {
  if (contains_any(line.text, {"Creating torch.float16", "Creating fp16", "mixed_float16",
                               "Using 16bit", "AmpOptimWrapper"})) {
    add("precision", "float16", quote_line(line), settings);
  }
  constexpr std::string_view kBatch = "batch size per device = ";
  if (const std::size_t at = line.text.find(kBatch); at != kNone) {
    const std::string_view value = trimmed(line.text.substr(at + kBatch.size()));
    if (parse_number(value)) add("batch_size", std::string(value), quote_line(line), settings);
  }
}

}  // namespace

void read_settings(const LogLine& line, std::vector<LoggedSetting>& settings) {
  if (line.number > kLastLine || line.text.size() > kLongestLine) return;
  const bool is_list = contains_any(line.text, {"Namespace(", ".py --", "'--", "python "});
  // The learning rate of one step is no setting.
  const bool is_record =
      line.step || contains_any(line.text, {"loss':", "loss\":", "loss=", "loss:", "loss =",
                                            "Loss:", "Loss=", "Warning", "Error"});
  if (is_record && !is_list) return;
  read_pairs(line, settings);
  read_sentences(line, settings);
}

}  // namespace whynan::formats
