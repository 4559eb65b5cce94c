// The standalone binary: the commands that need no Python.

#include <fmt/core.h>

#include <cstdio>
#include <exception>
#include <string>
#include <variant>
#include <vector>

#include "cli/check.h"
#include "cli/command.h"

namespace whynan::cli {
namespace {

Reply reply_to(const Command& command) {
  if (const auto* reply = std::get_if<Reply>(&command)) return *reply;
  const char* verb = std::holds_alternative<Run>(command)      ? "run"
                     : std::holds_alternative<Replay>(command) ? "replay"
                                                               : "precision";
  return refusal(
      fmt::format("`{}` needs the Python package, and this is the standalone binary", verb),
      fmt::format("in the environment that has the framework: python -m pip install "
                  "PATH/TO/whynan, then python -m whynan {} ...",
                  verb));
}

int print(const Reply& reply) {
  std::FILE* stream = reply.status == 0 ? stdout : stderr;
  if (std::fputs(reply.text.c_str(), stream) >= 0 && std::fflush(stream) == 0) return reply.status;
  std::perror("whynan: error: cannot write the output");
  return kCannotDo;
}

}  // namespace
}  // namespace whynan::cli

int main(int argc, char** argv) {
  namespace cli = whynan::cli;
  try {
    const std::vector<std::string> arguments(argv + (argc > 0 ? 1 : 0), argv + argc);
    const cli::Command command = cli::parse(arguments);
    if (const auto* check = std::get_if<cli::Check>(&command)) return cli::check(*check);
    return cli::print(cli::reply_to(command));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "whynan: error: %s\n", error.what());
    return cli::kCannotDo;
  }
}
