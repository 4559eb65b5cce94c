#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <utility>

#include "bindings.h"
#include "finding/report.h"
#include "investigate/investigate.h"
#include "record.h"

namespace whynan::bindings {
namespace {

using namespace nb::literals;
using RunExperiment = std::function<Trace(Experiment)>;

class PythonSubject : public Subject {
 public:
  explicit PythonSubject(RunExperiment run) : run_(std::move(run)) {}
  Trace run(const Experiment& experiment) override { return run_(experiment); }

 private:
  RunExperiment run_;
};

void bind_history(nb::module_& m) {
  nb::class_<History>(m, "History")
      .def(nb::init<>())
      .def(
          "add_reading",
          [](History& history, std::int64_t step, double loss, double gradient_peak) {
            history.add(Reading{step, loss, gradient_peak});
            return history.is_newly_upset();
          },
          "step"_a, "loss"_a, "gradient_peak"_a, "Returns whether this reading begins an upset.")
      .def(
          "add_weighing",
          [](History& history, std::int64_t step, std::optional<double> rate,
             std::vector<float> peaks) { history.add(Weighing{step, rate, std::move(peaks)}); },
          "step"_a, "rate"_a.none(), "peaks"_a)
      .def_prop_ro("upset_step", &History::upset_step)
      .def_rw("weight_names", &History::weight_names);
}

void bind_sighting(nb::module_& m) {
  nb::enum_<Harm>(m, "Harm")
      .value("LOSS", Harm::kLoss)
      .value("GRADIENT", Harm::kGradient)
      .value("WEIGHTS", Harm::kWeights)
      .value("NORM_STATISTICS", Harm::kNormStatistics)
      .value("EVALUATION", Harm::kEvaluation)
      .value("ERROR", Harm::kError)
      .value("LOADING", Harm::kLoading);
  bind_record<EarlierFault>(m, "EarlierFault")
      .def_rw("source", &EarlierFault::source)
      .def_rw("text", &EarlierFault::text);
  bind_record<Sighting>(m, "Sighting")
      .def_rw("harm", &Sighting::harm)
      .def_rw("source", &Sighting::source)
      .def_rw("tensor", &Sighting::tensor)
      .def_rw("error", &Sighting::error)
      .def_rw("step", &Sighting::step)
      .def_rw("is_step_known", &Sighting::is_step_known)
      .def_rw("epoch", &Sighting::epoch, accepts_none())
      .def_rw("rank", &Sighting::rank, accepts_none())
      .def_rw("tolerated", &Sighting::tolerated)
      .def_rw("loss_scale", &Sighting::loss_scale, accepts_none())
      .def_rw("optimizer", &Sighting::optimizer)
      .def_rw("optimizer_settings", &Sighting::optimizer_settings)
      .def_rw("gradients_never_cleared", &Sighting::gradients_never_cleared)
      .def_rw("earlier_faults", &Sighting::earlier_faults)
      .def_rw("threads", &Sighting::threads)
      .def_rw("environment", &Sighting::environment);
}

void bind_experiment(nb::module_& m) {
  nb::enum_<Experiment::Action>(m, "Action")
      .value("REPEAT", Experiment::Action::kRepeat)
      .value("REVISIT", Experiment::Action::kRevisit)
      .value("RELOAD", Experiment::Action::kReload);
  bind_record<Experiment>(m, "Experiment")
      .def_rw("action", &Experiment::action)
      .def_rw("record_ops", &Experiment::record_ops)
      .def_rw("batch", &Experiment::batch, accepts_none())
      .def_rw("rows", &Experiment::rows)
      .def_rw("seed", &Experiment::seed, accepts_none())
      .def_rw("sought", &Experiment::sought, accepts_none())
      .def_rw("mend", &Experiment::mend)
      .def_rw("poison_new_memory", &Experiment::poison_new_memory)
      .def_rw("widen", &Experiment::widen)
      .def_rw("one_thread", &Experiment::one_thread)
      .def_rw("gradient_scale", &Experiment::gradient_scale);
}

}  // namespace

void bind_investigation(nb::module_& m) {
  bind_history(m);
  bind_sighting(m);
  bind_experiment(m);
  m.def(
      "investigate",
      [](RunExperiment run, const Sighting& sighting, const History& history) {
        PythonSubject subject(std::move(run));
        return ReportData{.findings = investigate(subject, sighting, history)};
      },
      "run"_a, "sighting"_a, "history"_a);
}

}  // namespace whynan::bindings
