#include "core/run/ranks.hpp"

#include <dshost/sdk/group.hpp>

#include "core/job/job.hpp"
#include "core/run/events.hpp"
#include "core/run/tensors.hpp"

namespace dshost {

Ranks::Ranks(const Job& job, const c10::Device& device)
    : host_(job.host),
      status_(job.status),
      device_(&device),
      rank_(job.rank),
      size_(job.world_size),
      local_rank_(job.local_rank) {}

void Ranks::sum(std::span<double> values) const {
  const Group group(host_);
  ++status_->meetings;
  if (group.size() == 1 || values.empty()) return;
  const ActivityScope scope(*status_, Activity::kWaitingForRanks);
  const at::Tensor on_device = tensor_of(std::as_bytes(values)).view(at::kDouble).to(*device_);
  group.sum(on_device).wait();
  std::copy_n(on_device.cpu().const_data_ptr<double>(), values.size(), values.begin());
}

bool Ranks::any(bool value) const {
  double count = value ? 1 : 0;
  sum({&count, 1});
  return count > 0;
}

std::vector<std::string> Ranks::gather(const std::string& mine) const {
  const Group group(host_);
  ++status_->meetings;
  if (group.size() == 1) return {mine};
  const ActivityScope scope(*status_, Activity::kWaitingForRanks);
  std::vector<std::string> all;
  for (const at::Tensor& part : group.gather_rows(tensor_of(mine).to(*device_))) {
    all.emplace_back(text_of(part.cpu()));
  }
  return all;
}

std::string Ranks::first_reason(const std::string& mine) const {
  for (const std::string& reason : gather(mine)) {
    if (!reason.empty()) return reason;
  }
  return "";
}

}  // namespace dshost
