#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

namespace whynan {

// One backward pass.
struct Reading {
  std::int64_t step = 0;
  double loss = 0;
  double gradient_peak = 0;
};

// The weights as `step` found them.
struct Weighing {
  std::int64_t step = 0;
  std::optional<double> rate{};  // Of the update that led here.
  // The largest magnitude of each tensor in `History::weight_names`; later ones may be missing.
  std::vector<float> peaks{};
};

// The course of a training run, in bounded memory: the first and the recent entries of each series
// are all kept, and those between grow sparser with age.
class History {
 public:
  static constexpr std::size_t kCapacity = 512;

  void add(const Reading& reading);
  void add(Weighing weighing);

  const std::vector<Reading>& readings() const { return readings_; }
  const std::vector<Weighing>& weighings() const { return weighings_; }

  // The step at which the loss or the gradients last left their usual level, unless they have
  // long since returned to it. The first step counts, as nothing is usual yet.
  std::optional<std::int64_t> upset_step() const { return upset_step_; }
  // Whether the last reading is the one that began that upset.
  bool is_newly_upset() const { return is_newly_upset_; }

  std::vector<std::string> weight_names;

 private:
  void follow_upsets(const Reading& reading);

  std::vector<Reading> readings_;
  std::vector<Weighing> weighings_;
  std::deque<Reading> calm_;
  int calm_streak_ = 0;
  int wild_streak_ = 0;
  std::optional<std::int64_t> upset_step_;
  bool is_newly_upset_ = false;
};

}  // namespace whynan
