#include "formats/configs/config.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cmath>

#include "io/read_error.h"

namespace whynan::formats {
namespace {

Settings proto(const std::string& text) { return read_text_proto("a.config", text); }
Settings yaml(const std::string& text) { return read_yaml("a.yaml", text, Syntax::kYaml); }

const Setting& at(const Settings& settings, const std::string& path) {
  const Setting* setting = settings.root().find(path);
  if (!setting) throw std::out_of_range(path);
  return *setting;
}

std::string written(const Settings& settings, const std::string& path) {
  const Setting& setting = at(settings, path);
  return settings.text().substr(setting.begin, setting.end - setting.begin);
}

std::string error_of(Settings (*read)(const std::string&), const std::string& text) {
  try {
    read(text);
  } catch (const io::ReadError& error) {
    return fmt::format("{}: {}", error.line.value_or(0), error.what());
  }
  return "";
}

constexpr const char* kProto = R"(# rate: 5
train: {
  rate: .08, small: 1e-3f; mask: 0x10
  path: 'a#b' "\x41\101\n"  # c
  scales: [0.5, 2]
  inner < on: True >
})";

TEST(TextProto, ReadsEveryWayToWriteAValue) {
  const Settings settings = proto(kProto);
  EXPECT_EQ(at(settings, "train.rate").number, 0.08);
  EXPECT_EQ(at(settings, "train.small").number, 1e-3);
  EXPECT_EQ(at(settings, "train.mask").number, 16);
  EXPECT_EQ(at(settings, "train.path").value, "a#bAA\n");
  EXPECT_EQ(settings.root().all("train.scales").size(), 2);
  EXPECT_TRUE(at(settings, "train.inner.on").is_on());
  EXPECT_EQ(settings.source_of(at(settings, "train.path")).line, 4);
  EXPECT_EQ(written(settings, "train.small"), "1e-3f");
}

TEST(TextProto, NamesTheLineOfASyntaxError) {
  EXPECT_EQ(error_of(proto, "a: 1\nb {\n c: 2\n"), "2: the block `b` is never closed");
  EXPECT_EQ(error_of(proto, "a: 1\r\nb: 'x\r\n"), "2: a string lacks its closing '");
  EXPECT_EQ(error_of(proto, "a:\nb: 1"), "1: `a` has no value");
  EXPECT_EQ(error_of(proto, "a {}\n}"), "2: expected the name of a setting, but found `}`");
}

TEST(TextProto, RefusesEveryCutInsideABlockAndEndlessNesting) {
  const std::string text = kProto;
  for (std::size_t size = text.find("train") + 1; size < text.size(); ++size) {
    EXPECT_NE(error_of(proto, text.substr(0, size)), "") << size;
  }
  std::string deep;
  for (int i = 0; i < 100'000; ++i) deep += "a{";
  EXPECT_EQ(error_of(proto, deep), "1: blocks are nested too deeply");
}

TEST(Yaml, FollowsAnchorsAndPassesOverTags) {
  const Settings settings = yaml(
      "base: &base {lr: 1e-3, steps: 10_000}\n"
      "name: 'caf\xC3\xA9''s'\n"
      "run: !Trainer\n"
      "  <<: *base\n"
      "  steps: !!int &n 5\n"
      "  learningRate: ${base.lr}\n"
      "  clip: .NaN\n");
  EXPECT_EQ(at(settings, "run.lr").number, 1e-3);
  EXPECT_EQ(at(settings, "base.steps").number, 10'000);
  EXPECT_EQ(settings.root().all("run.steps").size(), 1);
  EXPECT_EQ(written(settings, "run.steps"), "5");
  EXPECT_EQ(written(settings, "name"), "'caf\xC3\xA9''s'");
  EXPECT_EQ(at(settings, "run.learning_rate").number, std::nullopt);
  EXPECT_TRUE(std::isnan(at(settings, "run.clip").number.value_or(0)));
  EXPECT_EQ(settings.source_of(at(settings, "run.clip")).line, 7);
}

TEST(Yaml, StopsAtAliasesThatExplodeOrLoop) {
  std::string text = "a0: &a0 [1, 1]\n";
  for (int i = 1; i < 40; ++i) text += fmt::format("a{0}: &a{0} [*a{1}, *a{1}]\n", i, i - 1);
  EXPECT_THROW(yaml(text), io::ReadError);
  EXPECT_THROW(yaml("a: &a {b: *a}"), io::ReadError);
  EXPECT_THROW(yaml("a: &a {<<: *a}"), io::ReadError);
  EXPECT_TRUE(error_of(yaml, "a: 1\nb: c: d\n").starts_with("2: it is not valid YAML"));
  EXPECT_TRUE(error_of(yaml, "a:\n\tb: 1\n\tc: 2\n").ends_with("line 2 is indented with a tab"));
}

TEST(Json, ReadsTabsCommentsAndSurrogatePairs) {
  const Settings settings = read_yaml(
      "a.json", "{\n\t// why\n\t\"name\":\"\\ud83d\\ude00//\",\n\t\"lr\":0.5}", Syntax::kJson);
  EXPECT_EQ(written(settings, "lr"), "0.5");
  EXPECT_EQ(settings.source_of(at(settings, "lr")).line, 4);
}

TEST(ConfigSyntax, GoesByContent) {
  EXPECT_EQ(config_syntax("item { id: 1 name: 'a' }", ".txt"), Syntax::kTextProto);
  EXPECT_EQ(config_syntax("seed: 1\ndata_config{\n  num_classes: 3\n", ""), Syntax::kTextProto);
  EXPECT_EQ(config_syntax("model: {num_classes: 3}\nlr: 0.1\n", ".yaml"), Syntax::kYaml);
  EXPECT_EQ(config_syntax("train:\n  lr: 0.1\n", ".txt"), Syntax::kYaml);
  EXPECT_EQ(config_syntax(R"({"optimizer": {"lr": 0.1}})", ".txt"), Syntax::kJson);
}

TEST(ConfigSyntax, SaysNoToDataLogsAndProse) {
  for (const char* text : {
           R"({"info": {"num_classes": 2}, "images": [{"id": 1}], "annotations": []})",
           R"({"max_steps": 9, "log_history": [{"learning_rate": 0.1}]})",
           R"({"loss": [0.5, 0.4], "lr": [0.1, 0.1]})",
           "{\"lr\": 0.1}\n{\"lr\": 0.2}\n",
           R"([{"lr": 0.1}])",
           "lr,batch_size\n0.1,8\n",
           "lr: 0.1 loss: 3\nlr: 0.1 loss: nan\n",
           "batch_size: 8\nEpoch 1 starts\nEpoch 2 starts\n",
           "How to train\n\nSet the rate like this\nlr: 0.1\n",
           "name: tests\non: push\n",
           "0 0.5 0.5 0.1 0.1\n",
       }) {
    EXPECT_EQ(config_syntax(text, ".txt"), std::nullopt) << text;
  }
}

}  // namespace
}  // namespace whynan::formats
