#include "host/plan/placement.hpp"

#include <xxhash.h>

#include "host/base/error.hpp"
#include "host/registry/option.hpp"

namespace dshost::host {
namespace {

constexpr const char* kRestartCount = "TORCHELASTIC_RESTART_COUNT";

struct Address {
  std::string host;
  int port = 0;
};

int whole_number(const std::string& source, const std::string& text, int min, int max) {
  try {
    const Value value = parse_value({.type = OptionType::kInt, .min = min, .max = max}, text);
    if (!is_set(value)) throw UsageError("needs a number");
    return static_cast<int>(std::get<int64_t>(value));
  } catch (const UsageError& error) {
    throw UsageError(source + ": " + error.what());
  }
}

Address parse_address(const std::string& text) {
  const size_t colon = text.rfind(':');
  std::string host = colon == std::string::npos ? "" : text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  if (host.empty() || host.find_first_of(bracketed ? "[]/ " : "[]/ :") != std::string::npos) {
    throw UsageError("--rendezvous: " + quote(text) +
                     " is not HOST:PORT, such as node0:29500 or [fd00::1]:29500");
  }
  return {host, whole_number("--rendezvous, its port", text.substr(colon + 1), 1, kLastPort)};
}

class Variables {
 public:
  explicit Variables(Environment environment) : environment_(std::move(environment)) {}

  std::string text(const char* name) const {
    const char* value = environment_(name);
    return value == nullptr ? "" : value;
  }

  bool has(const char* name) const { return !text(name).empty(); }

  std::string required(const char* name) const {
    if (has(name)) return text(name);
    throw UsageError("the environment makes this process one of several, but " + std::string(name) +
                     " is not set; set it, or pass --nodes 1 to run alone");
  }

  int number(const char* name, int min, int max) const {
    return whole_number("the variable " + std::string(name), required(name), min, max);
  }

 private:
  Environment environment_;
};

Placement meeting_at(const Address& address, Placement placement) {
  placement.host = address.host;
  placement.port = address.port;
  return placement;
}

Placement from_flags(const CommandLine& line, const std::optional<Address>& address) {
  const int nodes = whole_number("--nodes", line.values("nodes").back(), 1, kMostProcesses);
  Placement placement{.process_count = nodes};
  if (line.has("node-rank")) {
    placement.process = whole_number("--node-rank", line.values("node-rank").back(), 0, nodes - 1);
  }
  if (nodes == 1) return placement;
  if (!line.has("node-rank")) {
    throw UsageError("--nodes needs --node-rank, this node's number from 0 to " +
                     std::to_string(nodes - 1));
  }
  if (!address) throw UsageError("--nodes needs --rendezvous HOST:PORT, an address of node 0");
  return meeting_at(*address, placement);
}

// Enroot's hook for PyTorch, like many a job script, copies some of a SLURM task's variables under
// torchrun's names. SLURM's own say more.
bool only_repeats_slurm(const Variables& variables) {
  const auto repeats = [&](const char* copy, const char* original) {
    return variables.has(copy) && variables.text(copy) == variables.text(original);
  };
  return !variables.has("LOCAL_WORLD_SIZE") && variables.has("SLURM_STEP_ID") &&
         repeats("RANK", "SLURM_PROCID") && repeats("WORLD_SIZE", "SLURM_NTASKS") &&
         repeats("LOCAL_RANK", "SLURM_LOCALID");
}

// torchrun, or a Kubernetes operator, which sets no LOCAL_RANK and leaves the pod to this process.
Placement from_torch(const Variables& variables, const std::optional<Address>& address) {
  const int count = variables.number("WORLD_SIZE", 1, kMostProcesses);
  const std::string run_id = variables.text("TORCHELASTIC_RUN_ID");
  Placement placement{.process_count = count,
                      .process = variables.number("RANK", 0, count - 1),
                      .job_id = run_id == "none" ? "" : run_id,
                      .restarts = variables.has(kRestartCount)
                                      ? variables.number(kRestartCount, 0, kMostProcesses)
                                      : 0};
  if (count == 1) return placement;
  if (variables.has("LOCAL_RANK")) {
    placement.local_count = variables.number("LOCAL_WORLD_SIZE", 1, count);
    placement.local_process = variables.number("LOCAL_RANK", 0, placement.local_count - 1);
    placement.one_rank = true;
  }
  if (address) return meeting_at(*address, placement);
  placement.store_is_served = variables.text("TORCHELASTIC_USE_AGENT_STORE") == "True";
  return meeting_at(
      {variables.required("MASTER_ADDR"), variables.number("MASTER_PORT", 1, kLastPort)},
      placement);
}

Placement from_open_mpi(const Variables& variables, const std::optional<Address>& address) {
  const int count = variables.number("OMPI_COMM_WORLD_SIZE", 1, kMostProcesses);
  if (count == 1) return {};
  const int local_count = variables.number("OMPI_COMM_WORLD_LOCAL_SIZE", 1, count);
  Placement placement{
      .process_count = count,
      .process = variables.number("OMPI_COMM_WORLD_RANK", 0, count - 1),
      .local_count = local_count,
      .local_process = variables.number("OMPI_COMM_WORLD_LOCAL_RANK", 0, local_count - 1),
      .one_rank = true};
  // A random key of the job. The namespace recurs too soon to name a directory.
  if (const auto key = variables.text("OMPI_MCA_orte_precondition_transports"); !key.empty()) {
    placement.job_id = "mpi-" + std::to_string(XXH32(key.data(), key.size(), 0));
  }
  if (address) return meeting_at(*address, placement);
  if (!placement.is_single_node()) {
    throw UsageError(
        "mpirun does not tell where rank 0 is; pass --rendezvous HOST:PORT, an address of its "
        "node");
  }
  return meeting_at({.host = "127.0.0.1"}, placement);  // at any free port
}

}  // namespace

std::optional<Placement> read_placement(const CommandLine& line, const Environment& environment) {
  std::optional<Address> address;
  if (line.has("rendezvous")) address = parse_address(line.values("rendezvous").back());
  if (line.has("nodes")) return from_flags(line, address);
  if (line.has("node-rank")) throw UsageError("--node-rank needs --nodes, the number of nodes");

  // mpirun may have started torchrun, but hardly the reverse.
  const Variables variables(environment);
  if (variables.has("RANK") && variables.has("WORLD_SIZE") && !only_repeats_slurm(variables)) {
    return from_torch(variables, address);
  }
  if (variables.has("OMPI_COMM_WORLD_SIZE")) return from_open_mpi(variables, address);
  if (address) throw UsageError("--rendezvous needs --nodes and --node-rank");
  return std::nullopt;
}

std::optional<std::string> read_agent(const Environment& environment) {
  const Variables variables(environment);
  // It is FOLDER/attempt_N/LOCAL_RANK/error.json, and each agent gives its FOLDER a random name.
  const std::string file = variables.text("TORCHELASTIC_ERROR_FILE");
  // An agent that keeps no logs has only the run id, so a later launch with that id is a restart.
  const std::string name = file.empty() ? variables.text("TORCHELASTIC_RUN_ID")
                                        : file.substr(0, file.rfind("/attempt_"));
  if (name.empty() || name == "none") return std::nullopt;
  return "agent-" + hash_text(name);
}

bool is_started_by_mpirun(const Environment& environment) {
  const Variables variables(environment);
  return variables.has("OMPI_COMM_WORLD_SIZE") && !variables.has("TORCHELASTIC_RUN_ID");
}

}  // namespace dshost::host
