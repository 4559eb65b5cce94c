#include "scan/idle_cores.h"

#include <exception>
#include <thread>
#include <vector>

namespace whynan::scan {
namespace {

bool take_one(std::atomic<int>* cores) {
  int count = cores ? cores->load() : 0;
  while (count > 0 && !cores->compare_exchange_weak(count, count - 1)) {
  }
  return count > 0;
}

}  // namespace

void share_with_idle_cores(const Input& input, std::size_t count,
                           const std::function<void(std::size_t)>& task) {
  std::atomic<std::size_t> next = 0;
  std::atomic_flag has_failed;
  std::exception_ptr failure;
  const auto run = [&](std::size_t index) {
    try {
      task(index);
    } catch (...) {
      if (!has_failed.test_and_set()) failure = std::current_exception();
      next = count;
    }
  };
  const auto help = [&] {
    for (std::size_t index = next++; index < count; index = next++) run(index);
    ++*input.idle_cores;
  };
  {
    std::vector<std::jthread> helpers;
    for (std::size_t index = next++; index < count; index = next++) {
      // A core may fall idle at any time.
      while (next + helpers.size() < count && take_one(input.idle_cores)) {
        helpers.emplace_back(help);
      }
      run(index);
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace whynan::scan
