// Sums one pass's gradients over ranks, bucket by bucket, while its backward pass still runs.
#pragma once

#include <dshost/strategy.h>

#include <dshost/sdk/gradients.hpp>
#include <dshost/sdk/group.hpp>
#include <dshost/sdk/packing.hpp>
#include <vector>

namespace ddp {

// The layout depends only on the model and the limit, never on the order in which gradients were
// seen to arrive: on three ranks or more it decides how sums round, and so whether resume is exact.
class Buckets {
 public:
  // `parameters` are in the order in which their gradients are expected.
  Buckets(const dshost::Group& group, const std::vector<at::Tensor>& parameters,
          int64_t limit_bytes)
      : group_(&group) {
    std::vector<int64_t> offsets;
    std::vector<int64_t> starts{0};
    int64_t end = 0;
    for (const at::Tensor& parameter : parameters) {
      if ((end - starts.back()) * kFloatBytes >= limit_bytes) starts.push_back(end);
      members_.push_back({.parameter = parameter, .bucket = starts.size() - 1});
      offsets.push_back(end);
      end += dshost::aligned_bytes(parameter) / kFloatBytes;
    }

    // The last bucket also carries the tally, and a count of the ranks that used each parameter.
    const auto count = static_cast<int64_t>(parameters.size());
    const at::Tensor flat = parameters.front().detach().new_zeros({end + DSH_MAX_TALLY + count});
    tally_ = tally_room_ = flat.narrow(0, end, DSH_MAX_TALLY);
    users_ = flat.narrow(0, end + DSH_MAX_TALLY, count);
    starts.push_back(flat.numel());

    buckets_.resize(starts.size() - 1);
    for (size_t i = 0; i < buckets_.size(); ++i) {
      buckets_[i].flat = flat.slice(0, starts[i], starts[i + 1]);
    }
    for (size_t i = 0; i < members_.size(); ++i) {
      Member& member = members_[i];
      member.view = flat.narrow(0, offsets[i], member.parameter.numel()).view_as(member.parameter);
      ++buckets_[member.bucket].members;
    }
  }

  void send_when_ready(bool sends) { sends_when_ready_ = sends; }

  // Autograd has added to this parameter's gradient.
  void gradient_ready(size_t index) {
    Member& member = members_[index];
    if (member.bucket < started_) {
      throw std::logic_error(
          "a gradient arrived after its bucket was sent: a nested backward pass, as in reentrant "
          "activation checkpointing, must not share parameters with the outer one");
    }
    dshost::move_gradient_to(member.parameter, member.view);
    if (!sends_when_ready_) return;

    // Every rank must start its buckets in the same order.
    ++buckets_[member.bucket].ready;
    while (started_ + 1 < buckets_.size() && buckets_[started_].complete()) start_next();
  }

  void send_the_rest(const at::Tensor& tally) {
    all_used_ = mark_used();
    if (tally_.numel() != tally.numel()) tally_ = tally_room_.zero_().narrow(0, 0, tally.numel());
    tally_.copy_(tally);
    while (started_ < buckets_.size()) start_next();
  }

  // Afterwards each gradient is a view of its bucket, so nothing is copied back.
  void wait(const at::Tensor& tally) {
    for (Bucket& bucket : buckets_) bucket.work.wait();
    reset();
    tally.copy_(tally_);
    if (!all_used_) adopt_gradients_of_other_ranks();
  }

  // It drops any sum that has not been waited for: those of a failed capture never began.
  void reset() {
    for (Bucket& bucket : buckets_) {
      bucket.work = {};
      bucket.ready = 0;
    }
    started_ = 0;
    sends_when_ready_ = false;
  }

 private:
  static constexpr int64_t kFloatBytes = sizeof(float);

  struct Member {
    at::Tensor parameter;
    size_t bucket = 0;
    at::Tensor view;
  };

  struct Bucket {
    at::Tensor flat;
    size_t members = 0;
    size_t ready = 0;
    dshost::Group::Work work;

    [[nodiscard]] bool complete() const { return ready == members; }
  };

  void start_next() {
    Bucket& bucket = buckets_[started_++];
    bucket.work = group_->sum(bucket.flat);
  }

  bool mark_used() {
    bool all_used = true;
    users_.fill_(1);
    for (size_t i = 0; i < members_.size(); ++i) {
      if (members_[i].parameter.grad().defined()) continue;
      members_[i].view.zero_();
      users_[static_cast<int64_t>(i)].zero_();
      all_used = false;
    }
    return all_used;
  }

  // This waits for a GPU.
  void adopt_gradients_of_other_ranks() {
    const at::Tensor users = users_.cpu();
    for (size_t i = 0; i < members_.size(); ++i) {
      if (users.const_data_ptr<float>()[i] == 0) continue;
      members_[i].parameter.mutable_grad() = members_[i].view;
    }
  }

  const dshost::Group* group_;
  std::vector<Member> members_;
  std::vector<Bucket> buckets_;
  at::Tensor tally_room_;
  at::Tensor tally_;  // the part of it in use
  at::Tensor users_;
  size_t started_ = 0;
  bool all_used_ = true;  // by this rank
  bool sends_when_ready_ = false;
};

}  // namespace ddp
