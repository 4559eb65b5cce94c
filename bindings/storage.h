#pragma once

#include <utility>

#include "bindings.h"
#include "io/remote.h"

namespace whynan::bindings {

// `whynan._check.storage.Storage`, as the core calls it: on any thread, without the GIL.
class LentStorage : public io::Storage {
 public:
  explicit LentStorage(nb::handle lent) : lent_(lent) {}

  std::optional<Entry> find(const std::string& url) override;
  std::vector<Entry> list(const std::string& url) override;
  std::vector<std::string> glob(const std::string& url) override;
  std::string read(const std::string& url, std::uint64_t offset, std::uint64_t size) override;

 private:
  nb::handle lent_;
};

}  // namespace whynan::bindings
