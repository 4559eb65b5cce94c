#include <whynan/stats.h>

#include <cmath>
#include <cstdint>
#include <iostream>

int main() {
  const float values[] = {1, 2, NAN, 6};
  const std::int64_t shape[] = {2, 2};
  const whynan::Stats found = whynan::stats({values, whynan::DType::kF32, shape});
  std::cout << "nan=" << found.nan << " first_bad=" << found.first_bad << " mean=" << found.mean;
}
