// Argument checks, tensor views and memory allocation that the kernels share.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <optional>
#include <stdexcept>
#include <vector>

#include "threads.h"

// Defines torch.ops.weft_cpu.NAME for CPU tensors, with the function's signature as its schema.
#define WEFT_EXPORT(name) \
  TORCH_LIBRARY_FRAGMENT(weft_cpu, m) { m.def(#name, torch::dispatch(c10::kCPU, &name)); }

namespace weft {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

// Thrown before a kernel writes anything. The op's Python check names the cause (see
// fast_path.cpp).
struct UnsupportedArguments : std::invalid_argument {
  UnsupportedArguments()
      : std::invalid_argument("the CPU kernel does not support these arguments") {}
};

inline void require(bool condition) {
  if (!condition) throw UnsupportedArguments();
}

// `tensor` has this dtype and shape, and its last dimension is contiguous.
inline void require(const Tensor& tensor, at::ScalarType dtype, at::IntArrayRef shape) {
  require(tensor.scalar_type() == dtype && tensor.sizes() == shape);
  require(tensor.strides().back() == 1 || shape.back() == 1 || !tensor.numel());
}

inline void require_contiguous(const Tensor& tensor, at::ScalarType dtype, at::IntArrayRef shape) {
  require(tensor.scalar_type() == dtype && tensor.sizes() == shape && tensor.is_contiguous());
}

template <typename T>
inline T* data(const Tensor& tensor) {
  return static_cast<T*>(tensor.data_ptr());
}

template <typename T>
inline T* data(const MaybeTensor& tensor) {
  return tensor ? data<T>(*tensor) : nullptr;
}

// Calls body.operator()<T>() with the dtype's C++ type.
template <typename Body>
inline void dispatch_dtype(at::ScalarType dtype, Body&& body) {
  switch (dtype) {
    case at::kBFloat16:
      return body.template operator()<BFloat16>();
    case at::kHalf:
      return body.template operator()<c10::Half>();
    case at::kFloat:
      return body.template operator()<float>();
    default:
      throw UnsupportedArguments();
  }
}

// Rows of a [num_tokens, hidden_size] or [num_tokens, num_heads, head_size] optional tensor.
template <typename T>
struct Rows {
  T* base = nullptr;
  int64_t token_stride = 0, head_stride = 0;

  Rows(const Tensor& tensor)
      : base(data<T>(tensor)), token_stride(tensor.stride(0)), head_stride(tensor.stride(1)) {}
  Rows(const MaybeTensor& tensor) {
    if (tensor) *this = Rows(*tensor);
  }
  T* operator()(int64_t token, int64_t head = 0) const {
    return base + token * token_stride + head * head_stride;
  }
};

// A cache shaped [num_blocks, num_kv_heads, block_size, 2 * head_size].
template <typename T>
struct PagedCache {
  T* base;
  int64_t num_blocks, block_size, block_stride, head_stride, token_stride;

  PagedCache(const Tensor& cache)
      : base(data<T>(cache)),
        num_blocks(cache.size(0)),
        block_size(cache.size(2)),
        block_stride(cache.stride(0)),
        head_stride(cache.stride(1)),
        token_stride(cache.stride(2)) {}
  T* at(int64_t block, int64_t offset, int64_t head) const {
    TORCH_CHECK_INDEX(0 <= block && block < num_blocks, "a slot in block ", block,
                      " is outside the KV cache of ", num_blocks, " blocks");
    return base + block * block_stride + head * head_stride + offset * token_stride;
  }
  T* slot(int64_t slot, int64_t head) const {
    return at(slot / block_size, slot % block_size, head);
  }
};

// Faulting in a large new output costs more than computing it, unless its pages are huge.
inline Tensor allocate(at::IntArrayRef shape, at::ScalarType dtype) {
  Tensor tensor = at::detail::empty_cpu(shape, dtype);
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (tensor.nbytes() >= 2 * kHugePage) {
    const auto begin = reinterpret_cast<uintptr_t>(tensor.data_ptr());
    const uintptr_t aligned = round_up(begin, kHugePage);
    madvise(reinterpret_cast<void*>(aligned), (begin + tensor.nbytes() - aligned) & -kHugePage,
            MADV_HUGEPAGE);
  }
#endif
  return tensor;
}

// Aligned memory that only grows. Declared thread_local, it avoids an allocation in each call.
class Scratch {
 public:
  template <typename T = float>
  T* reserve(int64_t count) {
    const size_t lines = ceil_div(count * sizeof(T), kCacheLine) + 1;
    if (lines_.size() < lines) lines_ = std::vector<Line>(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

// A vector of any float type as fp32, or null if it is absent.
inline const float* convert_to_floats(const MaybeTensor& vector, int64_t size, Scratch& scratch,
                                      float offset = 0) {
  if (!vector) return nullptr;
  require(*vector, vector->scalar_type(), {size});
  float* floats = scratch.reserve(size);
  dispatch_dtype(vector->scalar_type(), [&]<typename T>() {
    const T* src = data<T>(vector);
    for_each_vector(size,
                    [=](int64_t i, int64_t n) { store(floats + i, load(src + i, n) + offset); });
  });
  return floats;
}

}  // namespace weft
