#include "scan/cluster.h"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "report/json.h"
#include "scan_support.h"

namespace whynan::testing {
namespace {

// Runs each task in this process, and loses the last `lost` bytes of its answer.
scan::Options on_cluster(std::size_t lost = 0) {
  return {.cluster = [lost](const std::vector<std::string>& tasks, const auto& receive) {
    for (std::size_t task = 0; task < tasks.size(); ++task) {
      const std::string answer = scan::run_task(tasks[task], {});
      receive(scan::Outcome{task, answer.substr(0, answer.size() - lost)});
    }
  }};
}

TEST(Cluster, MessagesCarryTheWholeReport) {
  const Scratch scratch;
  std::string log, table = "x,label\n";
  for (int step = 0; step < 40; ++step) {
    log += fmt::format("step {} loss {}\n", step, step > 20 ? "nan" : "1.5");
    table += fmt::format("{},{}\n", step == 7 ? "inf" : "2.5", step == 9 ? 5 : step % 3);
  }
  write_file("run/train.yaml", "num_classes: 3\nlearning_rate: 0.01\n");
  write_file("run/train.log", log);
  write_file("run/caf\xe9.csv", table);
  const ReportData local = scan::report_of(*scan::run({"run"}, {}));
  ASSERT_GE(local.findings.size(), 3);
  EXPECT_EQ(report::to_json(scan::report_of(*scan::run({"run"}, on_cluster()))),
            report::to_json(local));
  EXPECT_THROW(scan::run({"run"}, on_cluster(1)), std::runtime_error);
}

}  // namespace
}  // namespace whynan::testing
