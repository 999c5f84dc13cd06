// Collectives on tensors. In a run of one rank they do what one rank alone would.
#pragma once

#include <dshost/group.h>

#include <dshost/sdk/tensor.hpp>
#include <utility>
#include <vector>

namespace dshost {

// All ranks must make the same calls in the same order, on contiguous tensors on the device. With
// one rank, the calls do what that rank alone would.
class Group {
 public:
  // A collective under way. Call `wait` before you touch its tensors.
  class [[nodiscard]] Work {
   public:
    Work() = default;
    Work(const Group& group, dsh_work* work) : group_(&group), work_(work) {}
    Work(Work&& other) noexcept { *this = std::move(other); }
    Work& operator=(Work&& other) noexcept {
      std::swap(group_, other.group_);
      std::swap(work_, other.work_);
      return *this;
    }
    // It does not wait: after a failure the other ranks may never come.
    ~Work() = default;

    void wait() {
      if (work_ == nullptr) return;
      group_->host_.check(group_->table_->wait(group_->table_, std::exchange(work_, nullptr)));
    }

   private:
    const Group* group_ = nullptr;
    dsh_work* work_ = nullptr;
  };

  explicit Group(Host host) : host_(host), table_(host.find_service<dsh_group>(DSH_GROUP)) {}

  [[nodiscard]] int32_t rank() const { return table_ != nullptr ? table_->rank : 0; }
  [[nodiscard]] int32_t size() const { return table_ != nullptr ? table_->world_size : 1; }

  // An all-reduce, in place.
  Work sum(const at::Tensor& tensor) const { return start(&dsh_group::sum, lend(tensor)); }

  Work broadcast(const at::Tensor& tensor, int32_t root = 0) const {
    return start(&dsh_group::broadcast, lend(tensor), root);
  }

  // `all` is flat, and receives every rank's `mine` in rank order.
  Work all_gather(const at::Tensor& all, const at::Tensor& mine) const {
    if (table_ == nullptr) all.copy_(mine);
    return start(&dsh_group::all_gather, lend(all), lend(mine));
  }

  // A reduce-scatter: `mine` becomes the sum over ranks of this rank's part of `all`.
  Work sum_scatter(const at::Tensor& mine, const at::Tensor& all) const {
    if (table_ == nullptr) mine.copy_(all);
    return start(&dsh_group::sum_scatter, lend(mine), lend(all));
  }

  // Both are flat, with an equal part for each rank. On one rank they may be the same tensor.
  Work all_to_all(const at::Tensor& received, const at::Tensor& sent) const {
    const bool is_possible = table_ == nullptr || DSH_HAS(dsh_group, table_, all_to_all);
    if (!is_possible) throw UsageError("this accelerator has no all_to_all; build it for ABI 1.1");
    if (table_ == nullptr) received.copy_(sent);
    return start(&dsh_group::all_to_all, lend(received), lend(sent));
  }

  // Ranks that pass the same `part` form a smaller group. All parts must be of one size.
  [[nodiscard]] Group split(int32_t part, int32_t rank_in_part, int32_t part_size) const {
    Group smaller = *this;
    if (part_size == 1) {
      smaller.table_ = nullptr;
    } else if (part_size != size()) {
      host_.check(table_->split(table_, part, rank_in_part, part_size, &smaller.table_));
    }
    return smaller;
  }

  // Every rank's rows, one tensor a rank. Only their first dimension may differ.
  [[nodiscard]] std::vector<at::Tensor> gather_rows(const at::Tensor& rows) const {
    if (table_ == nullptr) return {rows};
    const at::Tensor counts = stack(rows.new_full({1}, rows.size(0), at::kLong)).view(-1).cpu();
    std::vector<int64_t> shape = rows.sizes().vec();
    shape[0] = counts.max().item<int64_t>();
    if (shape[0] == 0) return std::vector<at::Tensor>(size(), rows);

    const at::Tensor padded = rows.new_zeros(shape);
    padded.narrow(0, 0, rows.size(0)).copy_(rows.detach());
    const at::Tensor all = stack(padded);
    std::vector<at::Tensor> parts;
    parts.reserve(size());
    for (int32_t rank = 0; rank < size(); ++rank) {
      parts.push_back(all[rank].narrow(0, 0, counts.const_data_ptr<int64_t>()[rank]));
    }
    return parts;
  }

 private:
  template <class Function, class... Arguments>
  Work start(Function dsh_group::* function, Arguments... arguments) const {
    dsh_work* work = nullptr;
    if (table_ != nullptr) host_.check((table_->*function)(table_, arguments..., &work));
    return {*this, work};
  }

  [[nodiscard]] at::Tensor stack(const at::Tensor& mine) const {
    const at::Tensor flat = mine.view(-1);
    const at::Tensor all = mine.new_empty({size() * mine.numel()});
    all_gather(all, flat).wait();
    std::vector<int64_t> shape = mine.sizes().vec();
    shape.insert(shape.begin(), size());
    return all.view(shape);
  }

  Host host_;
  const dsh_group* table_;
};

}  // namespace dshost
