// The core library's one export: runs a job in one rank.
#include "core/job.hpp"
#include "core/loop/commands.hpp"

namespace dshost {
namespace {

// The services stand before any plugin is created, so that a constructor can look them up.
struct Rank {
  explicit Rank(const Job& job) : context(job), network(context), writer(context) {}

  int run() {
    context.start();
    const int status = context.run().command == DSH_FIT ? fit(context, network, writer)
                                                        : evaluate(context, network);
    // Rank 0 holds the store, and must not go while another rank may still need it.
    context.ranks().barrier();
    context.plugins.destroy_all();
    return status;
  }

  Context context;
  Network network;
  CheckpointWriter writer;
};

void report(const Job& job, Rank* rank, const std::string& text) {
  // LibTorch's errors carry a backtrace, which belongs in the log.
  std::string message = text.substr(0, text.find("\nException raised from "));
  if (message.size() != text.size()) Host(job.host).debug(text);
  // Only text crosses the ABI. These are the words of LibTorch's allocators and of the cpu
  // plugin's.
  for (const char* words : {"out of memory", "can't allocate memory", "std::bad_alloc"}) {
    if (text.find(words) == std::string::npos) continue;
    message +=
        "\nTry a smaller --batch-size with --accumulate, --recompute, --precision bf16, or "
        "--plugin sharded on more ranks.";
    break;
  }
  job.status->record_failure(message, monotonic_ns());
  if (rank == nullptr) return;
  rank->context.events.report_failure(message);
  rank->writer.finish_quietly();
}

}  // namespace
}  // namespace dshost

extern "C" __attribute__((visibility("default"))) int dshost_core_run(const dshost::Job& job) {
  // It is never destroyed: after a failure, plugins and collectives could wait for ever to wind
  // down.
  dshost::Rank* rank = nullptr;
  try {
    rank = new dshost::Rank(job);
    return rank->run();
  } catch (const dshost::UsageError& error) {
    dshost::report(job, rank, error.what());
    return dshost::kExitUsage;
  } catch (const std::exception& error) {
    dshost::report(job, rank, error.what());
    return dshost::kExitFailed;
  }
}
