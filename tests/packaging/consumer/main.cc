#include <whynan/check.h>
#include <whynan/stats.h>

#include <cmath>
#include <cstdint>
#include <iostream>

int main(int argc, char** argv) {
  const float values[] = {1, 2, NAN, 6};
  const std::int64_t shape[] = {2, 2};
  const whynan::Stats found = whynan::stats({values, whynan::DType::kF32, shape});
  std::cout << "nan=" << found.nan << " first_bad=" << found.first_bad << " mean=" << found.mean;

  const whynan::Report report = whynan::check({argv + 1, argv + argc});
  std::cout << (report.verdict() == whynan::Verdict::kFailing ? "\nfailing" : "\nnot failing");
}
