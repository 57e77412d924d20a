// Conservative tests for shared memory. They mirror vllm_weft/ops/overlap.py, which explains them.
#pragma once

#include <ATen/core/Tensor.h>

namespace weft {

// The bytes spanned by the dimensions whose stride is not a multiple of `period`; 0 counts all.
inline int64_t get_extent(const at::Tensor& tensor, int64_t period = 0) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const int64_t itemsize = tensor.itemsize();
  int64_t extent = itemsize;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    const int64_t stride = strides[dim] * itemsize;
    if (!period || stride % period) extent += (sizes[dim] - 1) * stride;
  }
  return extent;
}

inline bool may_overlap(const at::Tensor& first, const at::Tensor& second) {
  if (!first.is_alias_of(second) || !first.numel() || !second.numel()) return false;
  const int64_t distance = static_cast<const char*>(second.const_data_ptr()) -
                           static_cast<const char*>(first.const_data_ptr());
  if (distance >= get_extent(first) || -distance >= get_extent(second)) return false;
  for (const int64_t stride : first.strides()) {
    const int64_t period = stride * first.itemsize();
    if (!period) continue;
    const int64_t phase = (distance % period + period) % period;
    if (get_extent(first, period) <= phase && phase + get_extent(second, period) <= period) {
      return false;
    }
  }
  return true;
}

inline bool may_overlap_itself(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return false;
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    int64_t inner_extent = 1;
    for (size_t inner = 0; inner < sizes.size(); ++inner) {
      if (inner != dim && strides[inner] <= strides[dim]) {
        inner_extent += (sizes[inner] - 1) * strides[inner];
      }
    }
    if (sizes[dim] > 1 && strides[dim] < inner_extent) return true;
  }
  return false;
}

}  // namespace weft
