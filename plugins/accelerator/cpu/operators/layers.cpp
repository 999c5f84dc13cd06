// Layer normalisation, and max pooling of channels-last images.
#include <ATen/core/Tensor.h>
#include <ATen/ops/max_pool2d_with_indices_backward_cpu_dispatch.h>
#include <ATen/ops/max_pool2d_with_indices_cpu_dispatch.h>
#include <ATen/ops/native_layer_norm_backward_cpu_dispatch.h>
#include <ATen/ops/native_layer_norm_cpu_dispatch.h>

#include "common.hpp"

namespace cpu {
namespace {

using at::IntArrayRef;
using at::Tensor;
using Optional = std::optional<Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;

constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;

bool is_flat(const Tensor& tensor) { return is_float(tensor) && tensor.is_contiguous(); }

bool covers(const Tensor& input, IntArrayRef shape, const Optional& weight, const Optional& bias) {
  const auto fits = [&](const Optional& t) { return t && is_flat(*t) && t->sizes() == shape; };
  return shape.size() == 1 && is_flat(input) && input.dim() > 0 && input.size(-1) == shape[0] &&
         fits(weight) && fits(bias);
}

LayerNorm rows_of(const Tensor& input, const Tensor& weight, const Tensor& means,
                  const Tensor& inverse_deviations, int64_t begin, int64_t end) {
  return {.rows = end - begin,
          .width = weight.numel(),
          .input = input.const_data_ptr<float>() + begin * weight.numel(),
          .weight = weight.const_data_ptr<float>(),
          .means = means.mutable_data_ptr<float>() + begin,
          .inverse_deviations = inverse_deviations.mutable_data_ptr<float>() + begin};
}

Three normalise(const Kernels& kernels, const Tensor& input, const Tensor& weight,
                const Tensor& bias, double epsilon) {
  at::DimVector a_row(input.sizes());
  const int64_t width = std::exchange(a_row.back(), 1);
  const Tensor output = empty_floats(input.sizes());
  const Tensor means = empty_floats(a_row);
  const Tensor factors = empty_floats(a_row);
  at::parallel_for(0, means.numel(), kGrain / width, [&](int64_t begin, int64_t end) {
    kernels.normalise(rows_of(input, weight, means, factors, begin, end),
                      bias.const_data_ptr<float>(), static_cast<float>(epsilon),
                      output.mutable_data_ptr<float>() + begin * width);
  });
  return {output, means, factors};
}

Three normalise_backward(const Kernels& kernels, const Tensor& gradient, const Tensor& input,
                         const Tensor& weight, const Tensor& means, const Tensor& factors) {
  // Sums over bands of rows, and then over those, stay accurate and do not depend on the threads.
  constexpr int64_t kBand = 64;
  const int64_t width = weight.numel();
  const int64_t bands = at::divup(means.numel(), kBand);
  const Tensor outgoing = empty_floats(input.sizes());
  const Tensor weight_sums = empty_floats({bands, width}).zero_();
  const Tensor bias_sums = empty_floats({bands, width}).zero_();
  at::parallel_for(0, bands, 1, [&](int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      const int64_t row = band * kBand;
      kernels.normalise_backward(
          rows_of(input, weight, means, factors, row, std::min(row + kBand, means.numel())),
          gradient.const_data_ptr<float>() + row * width,
          outgoing.mutable_data_ptr<float>() + row * width,
          weight_sums.mutable_data_ptr<float>() + band * width,
          bias_sums.mutable_data_ptr<float>() + band * width);
    }
  });
  return {outgoing, weight_sums.sum(0), bias_sums.sum(0)};
}

std::optional<Pooling> pooling_of(const Kernels& kernels, const Tensor& input, IntArrayRef window,
                                  IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                                  bool rounds_up) {
  if (stride.empty()) stride = window;
  const auto within = [](IntArrayRef sizes, int64_t low, int64_t high) {
    return (sizes.size() == 1 || sizes.size() == 2) &&
           std::ranges::all_of(sizes, [&](int64_t size) { return low <= size && size <= high; });
  };
  if (!is_float(input) || input.dim() != 4 || input.suggest_memory_format() != kChannelsLast ||
      !input.is_contiguous(kChannelsLast) || input.size(1) % kernels.lanes != 0 || rounds_up ||
      !within(window, 1, std::min(input.size(2), input.size(3))) || !within(stride, 1, INT32_MAX) ||
      !within(padding, 0, 0) || !within(dilation, 1, 1)) {
    return std::nullopt;
  }
  return Pooling{.channels = input.size(1),
                 .input_height = input.size(2),
                 .input_width = input.size(3),
                 .output_height = (input.size(2) - window.front()) / stride.front() + 1,
                 .output_width = (input.size(3) - window.back()) / stride.back() + 1,
                 .window_height = window.front(),
                 .window_width = window.back(),
                 .stride_height = stride.front(),
                 .stride_width = stride.back()};
}

at::DimVector pooled_shape(const Pooling& pooling, const Tensor& input) {
  return {input.size(0), pooling.channels, pooling.output_height, pooling.output_width};
}

// visit(the image's offset in the input, and in the output), on all threads.
template <class Visit>
void for_each_image(const Tensor& input, const Tensor& output, const Visit& visit) {
  const int64_t images = input.size(0);
  at::parallel_for(0, images, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      visit(i * (input.numel() / images), i * (output.numel() / images));
    }
  });
}

std::tuple<Tensor, Tensor> pool(const Kernels& kernels, const Pooling& pooling,
                                const Tensor& input) {
  const Tensor output = empty_floats(pooled_shape(pooling, input), kChannelsLast);
  const Tensor places = at::cpu::empty(output.sizes(), at::kLong, kChannelsLast);
  for_each_image(input, output, [&](int64_t from, int64_t to) {
    kernels.pool(pooling, input.const_data_ptr<float>() + from,
                 output.mutable_data_ptr<float>() + to, places.mutable_data_ptr<int64_t>() + to);
  });
  return {output, places};
}

Tensor pool_backward(const Kernels& kernels, const Pooling& pooling, const Tensor& gradient,
                     const Tensor& input, const Tensor& places) {
  const Tensor outgoing = empty_floats(input.sizes(), kChannelsLast);
  for_each_image(input, gradient, [&](int64_t to, int64_t from) {
    kernels.pool_backward(pooling, gradient.const_data_ptr<float>() + from,
                          places.const_data_ptr<int64_t>() + from,
                          outgoing.mutable_data_ptr<float>() + to);
  });
  return outgoing;
}

}  // namespace

void replace_layers(torch::Library& library, const Kernels& kernels) {
  library.impl("native_layer_norm",
               [&kernels](const Tensor& input, IntArrayRef shape, const Optional& weight,
                          const Optional& bias, double epsilon) {
                 return covers(input, shape, weight, bias)
                            ? normalise(kernels, input, *weight, *bias, epsilon)
                            : at::cpu::native_layer_norm(input, shape, weight, bias, epsilon);
               });
  library.impl("native_layer_norm_backward",
               [&kernels](const Tensor& gradient, const Tensor& input, IntArrayRef shape,
                          const Tensor& means, const Tensor& factors, const Optional& weight,
                          const Optional& bias, std::array<bool, 3> wanted) {
                 const auto has_one_a_row = [&](const Tensor& tensor) {
                   return is_flat(tensor) && tensor.numel() * shape[0] == input.numel();
                 };
                 if (covers(input, shape, weight, bias) && wanted[0] && wanted[1] && wanted[2] &&
                     is_flat(gradient) && gradient.sizes() == input.sizes() &&
                     has_one_a_row(means) && has_one_a_row(factors)) {
                   return normalise_backward(kernels, gradient, input, *weight, means, factors);
                 }
                 return at::cpu::native_layer_norm_backward(gradient, input, shape, means, factors,
                                                            weight, bias, wanted);
               });
  library.impl("max_pool2d_with_indices", [&kernels](const Tensor& input, IntArrayRef window,
                                                     IntArrayRef stride, IntArrayRef padding,
                                                     IntArrayRef dilation, bool rounds_up) {
    const auto pooling = pooling_of(kernels, input, window, stride, padding, dilation, rounds_up);
    return pooling ? pool(kernels, *pooling, input)
                   : at::cpu::max_pool2d_with_indices(input, window, stride, padding, dilation,
                                                      rounds_up);
  });
  library.impl("max_pool2d_with_indices_backward",
               [&kernels](const Tensor& gradient, const Tensor& input, IntArrayRef window,
                          IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                          bool rounds_up, const Tensor& places) {
                 const auto pooling =
                     pooling_of(kernels, input, window, stride, padding, dilation, rounds_up);
                 if (pooling && is_float(gradient) && places.sizes() == gradient.sizes() &&
                     gradient.sizes().equals(pooled_shape(*pooling, input))) {
                   return pool_backward(kernels, *pooling, gradient.contiguous(kChannelsLast),
                                        input, places.contiguous(kChannelsLast));
                 }
                 return at::cpu::max_pool2d_with_indices_backward(
                     gradient, input, window, stride, padding, dilation, rounds_up, places);
               });
}

}  // namespace cpu
