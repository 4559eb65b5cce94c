#include "io/sink.h"

#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

namespace whynan::io {
namespace {

class FileSink : public Sink {
 public:
  explicit FileSink(const std::filesystem::path& path) : file_(std::fopen(path.c_str(), "wbxe")) {
    if (file_ == nullptr) fail();
  }
  ~FileSink() override {
    if (file_ != nullptr) std::fclose(file_);
  }
  FileSink(const FileSink&) = delete;
  FileSink& operator=(const FileSink&) = delete;

  void write(std::string_view bytes) override {
    if (file_ == nullptr) throw WriteError("the file is closed");
    if (!bytes.empty() && std::fwrite(bytes.data(), bytes.size(), 1, file_) != 1) fail();
  }

  void finish() override {
    if (file_ != nullptr && std::fclose(std::exchange(file_, nullptr)) != 0) fail();
  }

 private:
  [[noreturn]] static void fail() { throw WriteError(std::generic_category().message(errno)); }

  std::FILE* file_;
};

}  // namespace

SinkPtr create_file(const std::filesystem::path& path) { return std::make_unique<FileSink>(path); }

}  // namespace whynan::io
