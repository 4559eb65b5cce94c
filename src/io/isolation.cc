#include "io/isolation.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <system_error>
#include <vector>

namespace whynan::io {
namespace {

// Shared memory is copied up to this size in all. To write to the rest ends the child.
constexpr std::size_t kMostCopiedBytes = std::size_t{32} << 20;

void require(bool has_worked, const char* what) {
  if (!has_worked) throw std::system_error(errno, std::generic_category(), what);
}

// A descriptor shares its position with the parent's, and a pipe or a socket its content.
void detach_descriptors(std::span<const int> kept) {
  std::vector<int> descriptors;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    descriptors.push_back(std::stoi(entry.path().filename()));
  }
  for (const int descriptor : descriptors) {
    struct stat status{};
    if (std::ranges::count(kept, descriptor) > 0 || fstat(descriptor, &status) != 0) continue;
    const bool is_read = (S_ISREG(status.st_mode) || S_ISDIR(status.st_mode)) &&
                         (fcntl(descriptor, F_GETFL) & O_ACCMODE) != O_WRONLY;
    const std::string path = "/proc/self/fd/" + std::to_string(descriptor);
    int own = is_read ? open(path.c_str(), O_RDONLY) : -1;
    if (own >= 0) lseek(own, lseek(descriptor, 0, SEEK_CUR), SEEK_SET);
    if (own < 0) own = open("/dev/null", O_RDWR);
    require(own >= 0 && dup2(own, descriptor) >= 0, "cannot replace a descriptor");
    close(own);
  }
}

struct Mapping {
  void* start = nullptr;
  std::size_t size = 0;
  bool is_device = false;
};

std::vector<Mapping> shared_writable_mappings() {
  std::vector<Mapping> mappings;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::istringstream fields(line);
    void* start = nullptr;
    void* end = nullptr;
    char dash = 0;
    std::string access;
    fields >> start >> dash >> end >> access;
    if (access != "rw-s") continue;
    const auto has = [&](const char* text) { return line.find(text) != std::string::npos; };
    mappings.push_back(
        {start, static_cast<std::size_t>(static_cast<char*>(end) - static_cast<char*>(start)),
         has(" /dev/") && !has(" /dev/shm/") && !has(" /dev/zero")});
  }
  return mappings;
}

// Locks between processes, shared tensors and files that are mapped for writing.
void detach_memory() {
  std::vector<Mapping> mappings = shared_writable_mappings();
  std::ranges::sort(mappings, {}, &Mapping::size);
  std::size_t copied = 0;
  for (const auto& [start, size, is_device] : mappings) {
    copied += is_device ? 0 : size;
    if (is_device || copied > kMostCopiedBytes) {
      require(mprotect(start, size, PROT_READ) == 0, "cannot protect shared memory");
      continue;
    }
    void* copy = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(copy != MAP_FAILED, "cannot copy shared memory");
    std::memcpy(copy, start, size);
    require(mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) != MAP_FAILED,
            "cannot replace shared memory");
  }
}

// A seccomp program, which holds for libraries in C as it does for Python.
class Filter {
 public:
  Filter() { load(offsetof(seccomp_data, nr)); }

  void refuse(std::uint32_t call, std::uint32_t error) {
    code_.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
    answer(SECCOMP_RET_ERRNO | error);
  }

  // `flags` is the position of that argument.
  void refuse_to_write(std::uint32_t call, std::size_t flags) {
    code_.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 4));
    load(offsetof(seccomp_data, args) + flags * sizeof(std::uint64_t));
    code_.push_back(
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, O_WRONLY | O_RDWR | O_CREAT | O_TRUNC, 0, 1));
    answer(SECCOMP_RET_ERRNO | EROFS);
    answer(SECCOMP_RET_ALLOW);
  }

  void install() {
    answer(SECCOMP_RET_ALLOW);
    const sock_fprog program{static_cast<unsigned short>(code_.size()), code_.data()};
    require(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
                prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0,
            "cannot forbid writes");
  }

 private:
  void load(std::size_t offset) {
    code_.push_back(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, static_cast<std::uint32_t>(offset)));
  }
  void answer(std::uint32_t action) { code_.push_back(BPF_STMT(BPF_RET | BPF_K, action)); }

  std::vector<sock_filter> code_;
};

void forbid_writes() {
  Filter filter;
  filter.refuse_to_write(SYS_openat, 2);
  for (const int call :
       {SYS_unlinkat, SYS_renameat, SYS_renameat2, SYS_mkdirat, SYS_linkat, SYS_symlinkat,
        SYS_mknodat, SYS_truncate, SYS_fchmod, SYS_fchmodat, SYS_utimensat}) {
    filter.refuse(call, EROFS);
  }
#ifdef SYS_open  // Newer architectures have only the calls above.
  filter.refuse_to_write(SYS_open, 1);
  for (const int call : {SYS_creat, SYS_unlink, SYS_rename, SYS_mkdir, SYS_rmdir, SYS_link,
                         SYS_symlink, SYS_mknod, SYS_chmod}) {
    filter.refuse(call, EROFS);
  }
#endif
#ifdef SYS_openat2  // A filter cannot see what these are asked for. Callers do without them.
  filter.refuse(SYS_openat2, ENOSYS);
  filter.refuse(SYS_io_uring_setup, ENOSYS);
#endif
  filter.refuse(SYS_socket, EPERM);
  filter.refuse(SYS_kill, EPERM);
  filter.install();
}

}  // namespace

void isolate_this_process(std::span<const int> kept) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  // If memory runs out, the system is to end this process and not the job.
  std::ofstream("/proc/self/oom_score_adj") << 1000;
  detach_descriptors(kept);
  detach_memory();
  forbid_writes();
}

}  // namespace whynan::io
