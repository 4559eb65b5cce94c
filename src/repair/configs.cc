#include "repair/configs.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/text.h"
#include "io/text.h"
#include "scan/config_paths.h"

namespace whynan::repair {
namespace {

namespace fs = std::filesystem;

// Changes single values, and leaves every other byte of the text as it is.
class Editor {
 public:
  Editor(const Settings& settings, const ChangeLog& log) : settings_(settings), log_(log) {}

  void replace(const Setting& setting, const std::string& text, std::string_view why) {
    // Through an alias, several settings can share one value.
    if (setting.begin == setting.end || edits_.contains(setting.begin)) return;
    edits_[setting.begin] = {setting.end, text};
    note(setting, setting.key, fmt::format("changed {} to {}, {}", setting.value, text, why));
  }

  // On a line of its own before `sibling`, if that starts its line.
  void insert(const Setting& sibling, const std::string& key, const std::string& value,
              std::string_view why) {
    const std::string& text = settings_.text();
    const std::size_t line = text.find_last_of("\r\n", sibling.start) + 1;
    const bool starts_line = line > 0 && text.find_first_not_of(" \t", line) == sibling.start;
    const std::size_t ending = line - (line > 1 && text.compare(line - 2, 2, "\r\n") == 0 ? 2 : 1);
    const std::string gap = starts_line ? text.substr(ending, sibling.start - ending) : " ";
    edits_[sibling.start] = {sibling.start, fmt::format("{}: {}{}", key, value, gap)};
    note(sibling, key, fmt::format("set it to {}, {}", value, why));
  }

  void write(io::Sink& sink) const {
    const std::string_view text = settings_.text();
    std::size_t done = 0;
    for (const auto& [begin, edit] : edits_) {
      sink.write(text.substr(done, begin - done));
      sink.write(edit.text);
      done = edit.end;
    }
    sink.write(text.substr(done));
  }

 private:
  struct Edit {
    std::size_t end = 0;
    std::string text;
  };

  void note(const Setting& at, const std::string& key, std::string text) const {
    log_({{.file = settings_.file(), .line = settings_.line_at(at.start), .field = key},
          std::move(text)});
  }

  const Settings& settings_;
  const ChangeLog& log_;
  std::map<std::size_t, Edit> edits_;
};

// All three syntaxes read this form.
std::string in_quotes(const std::string& value) {
  std::string text = "\"";
  for (const char c : value) {
    if (c == '"' || c == '\\') text += '\\';
    text += c;
  }
  return text + '"';
}

void raise_instance_limit(const scan::Config& config, const std::vector<scan::DataFile>& data,
                          Editor& editor) {
  std::int64_t most = 0;
  for (const scan::DataFile& file : data) most = std::max(most, file.results->most_instances);
  if (!config.expected.max_instances || most <= config.expected.max_instances->value) return;
  constexpr std::string_view kWhy = "the most instances in one image";
  const Setting* block = config.settings->root().find("data_config");
  if (config.setup->max_instances) {
    editor.replace(*config.setup->max_instances, std::to_string(most), kWhy);
  } else if (block && !block->children.empty()) {
    editor.insert(*block->children.front(), "max_num_instances", std::to_string(most), kWhy);
  }
}

void count_background(const Setup& setup, const std::vector<scan::DataFile>& data, Editor& editor) {
  const auto count = setup.num_classes ? setup.num_classes->integer() : std::nullopt;
  if (!count || *count < 1) return;
  for (const scan::DataFile& file : data) {
    if (file.results->highest_class != *count) continue;
    editor.replace(*setup.num_classes, std::to_string(*count + 1), "to count the background");
  }
}

// The copy is in another folder, from which a relative path to the first weights leads nowhere.
void anchor_checkpoints(const scan::Input& input, const Settings& settings, Editor& editor) {
  for (const Setting* setting :
       settings.named({"fine_tune_checkpoint", "checkpoint", "init_checkpoint", "pretrained",
                       "pretrained_weights", "pretrained_model_path", "pretrained_model_file",
                       "pruned_model_path", "weights", "load_from", "resume", "resume_from",
                       "resume_from_checkpoint", "model_name_or_path"})) {
    const fs::path written = scan::written_path(setting->value);
    if (written.empty() || written.is_absolute()) continue;
    // Under these keys, a folder may be where the run writes.
    const bool may_be_folder = !is_one_of(setting->name, {"checkpoint", "weights"});
    for (const fs::path& path : {input.path.parent_path() / written, written}) {
      std::error_code ignored;
      // TensorFlow names a checkpoint by what its files start with.
      const bool is_there = fs::is_regular_file(path, ignored) ||
                            fs::exists(path.native() + ".index", ignored) ||
                            (may_be_folder && fs::is_directory(path, ignored));
      if (is_there)
        editor.replace(*setting, in_quotes(scan::full_path(path)), "to be found from the copy");
    }
  }
}

// Whether the path, as it is written, leads from the config's copy in `folder` to `target`.
bool still_leads_to(const fs::path& target, const fs::path& folder, const Setup& setup,
                    const DataPath& path) {
  const fs::path written = scan::written_path(path.setting->value);
  const fs::path root = folder / scan::written_path(setup.data_root ? setup.data_root->value : "");
  if (scan::full_path(root / written) == target) return true;
  // Readers look below the root first, and find nothing there only if it is not a real folder.
  std::error_code ignored;
  if (fs::exists(scan::full_path(root / written), ignored)) return false;
  if (setup.trainer != Trainer::kUltralytics) return scan::full_path(folder / written) == target;
  return written.native().starts_with("../") &&
         scan::full_path(root / written.native().substr(3)) == target;
}

void redirect_paths(const scan::Input& input, const Setup& setup, const Relocate& relocate,
                    Editor& editor) {
  const auto copy = relocate(input.path);
  if (!copy) return;
  for (const DataPath& path : setup.paths) {
    if (path.is_adopted || (path.found.empty() && path.labels.empty())) continue;
    const fs::path target = scan::full_path(relocate(path.pattern).value_or(path.pattern));
    if (still_leads_to(target, copy->parent_path(), setup, path)) continue;
    // Only Ultralytics is known to start from the config's folder.
    const bool is_beside = setup.trainer == Trainer::kUltralytics && !setup.data_root;
    const fs::path written = is_beside ? target.lexically_relative(copy->parent_path()) : target;
    editor.replace(*path.setting, in_quotes(written), "to lead to the copy");
  }
}

void repair_image_list(const scan::Input& input, const Relocate& relocate, const ChangeLog& log,
                       io::Sink& sink) {
  io::LineReader lines(input.open_text());
  std::int64_t changed = 0;
  while (const auto line = lines.next()) {
    const std::string_view text = trimmed(line->text);
    const bool stays = text.empty() || text.starts_with("./");
    const auto copy = stays ? std::nullopt : relocate(scan::listed_image(input.path, text));
    sink.write(copy ? std::string_view(copy->native()) : line->text);
    sink.write(line->ending);
    if (copy) ++changed;
  }
  if (changed == 0) return;
  log({{.file = input.name},
       fmt::format("changed {} of its paths to lead to the copies", changed)});
}

}  // namespace

void repair_config(const scan::Input& input, const scan::Config& config,
                   const std::vector<scan::DataFile>& data, const Relocate& relocate,
                   const ChangeLog& log, io::Sink& sink) {
  if (!config.setup) return repair_image_list(input, relocate, log, sink);
  const Setup& setup = *config.setup;
  Editor editor(*config.settings, log);
  if (setup.is_mask_rcnn) {
    raise_instance_limit(config, data, editor);
    count_background(setup, data, editor);
  }
  if (const auto needed = setup.classes_needed()) {
    editor.replace(*setup.num_classes, std::to_string(*needed), "to cover every named class");
  }
  redirect_paths(input, setup, relocate, editor);
  anchor_checkpoints(input, *config.settings, editor);
  editor.write(sink);
}

}  // namespace whynan::repair
