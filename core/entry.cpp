// The core library's one export: runs a job in one rank.
#include "core/job/job.hpp"
#include "core/job/libtorch_errors.hpp"
#include "core/loop/session.hpp"

namespace dshost {
namespace {

void report(const Job& job, Session* session, const std::string& text) {
  std::string message = without_backtrace(text);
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
  if (text.find("CUDA out of memory") != std::string::npos) {
    message += " A replayed step holds memory too, which --replay off frees.";
  }
  job.status->record_failure(message, monotonic_ns());
  if (session != nullptr) session->fail(message);
}

}  // namespace
}  // namespace dshost

extern "C" __attribute__((visibility("default"))) int dshost_core_run(const dshost::Job& job) {
  // After a failure it is never destroyed: plugins and collectives could wait for ever to wind
  // down.
  dshost::Session* session = nullptr;
  try {
    session = new dshost::Session(job, dshost::read_config(job));
    const int status = session->run();
    if (job.is_guest) delete session;
    return status;
  } catch (const dshost::UsageError& error) {
    dshost::report(job, session, error.what());
    return dshost::kExitUsage;
  } catch (const std::exception& error) {
    dshost::report(job, session, error.what());
    return dshost::kExitFailed;
  }
}
