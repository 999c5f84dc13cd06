// Stands behind the dsh_batch_request through which a plugin fills a batch.
#pragma once

#include <ATen/ops/empty.h>
#include <dshost/data.h>

#include <dshost/sdk/tensor.hpp>

#include "core/data/batch.hpp"
#include "core/run/service.hpp"
#include "core/run/tensors.hpp"

namespace dshost {

struct BatchFiller {
  using Request = Service<dsh_batch_request, BatchFiller>;

  Batch* batch;
  bool pinned = false;

  // `table` gives the split, the epoch and the seeds.
  Request request(Host host, dsh_batch_request table) {
    table.size = DSH_BATCH_REQUEST_SIZE;
    table.count = batch->keys.size();
    table.keys = batch->keys.data();
    table.add = Request::serve<&BatchFiller::add>;
    table.allocate = Request::serve<&BatchFiller::allocate>;
    return {*this, host, table};
  }

  void add(const char* name, dsh_tensor* handle) const {
    const at::Tensor tensor = borrow(handle);
    if (!tensor.defined())
      throw std::invalid_argument(c10::str("the tensor '", name, "' is undefined"));
    batch->names.emplace_back(name);
    batch->tensors.push_back(pinned && tensor.is_cpu() ? pin(tensor) : tensor);
  }

  void allocate(const char* name, const char* dtype, const int64_t* shape, uint64_t dimensions,
                void** data) const {
    const auto options = at::TensorOptions(dtype_named(dtype)).pinned_memory(pinned);
    batch->names.emplace_back(name);
    *data = batch->tensors.emplace_back(at::empty({shape, dimensions}, options)).data_ptr();
  }

  // pin_memory keeps the strides, and so cannot copy a tensor that `expand` made.
  static at::Tensor pin(const at::Tensor& tensor) {
    return (tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous()).pin_memory();
  }
};

}  // namespace dshost
