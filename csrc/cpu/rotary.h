// Rotary embedding of one token: its angles are read once, in fp32, and applied to every head.
#pragma once

#include "support.h"

namespace weft {

class Rotary {
 public:
  Rotary(const Tensor& positions, const Tensor& cache, int64_t num_tokens, int64_t head_size,
         bool is_neox, at::IntArrayRef sections, bool interleaved)
      : head_size_(head_size), is_neox_(is_neox), num_axes_(sections.empty() ? 1 : 3) {
    require(cache.dim() == 2 && cache.stride(1) == 1 && cache.size(1) % 2 == 0);
    num_pairs_ = cache.size(1) / 2;
    require(0 < num_pairs_ && 2 * num_pairs_ <= head_size && positions.scalar_type() == at::kLong);
    require(sections.empty() ? positions.sizes().equals({num_tokens})
                             : positions.sizes().equals({3, num_tokens}));
    if (!sections.empty()) assign_axes(sections, interleaved);
    positions_ = data<int64_t>(positions);
    axis_stride_ = positions.stride(0);
    token_stride_ = positions.stride(-1);
    cache_ = cache.data_ptr();
    cache_stride_ = cache.stride(0);
    dispatch_dtype(cache.scalar_type(),
                   [&]<typename T>() { read_cos_sin_ = &Rotary::read_cos_sin<T>; });
    for (int64_t axis = 0; axis < num_axes_; ++axis) {
      for (int64_t token = 0, max_position = cache.size(0); token < num_tokens; ++token) {
        const int64_t index = position(axis, token);
        TORCH_CHECK_INDEX(0 <= index && index < max_position, "position ", index,
                          " is outside cos_sin_cache, which has ", max_position, " rows");
      }
    }
  }

  // The token's cosines, then its sines. Valid until this thread's next call.
  const float* load_cos_sin(int64_t token) const {
    thread_local Scratch scratch;
    float* cos_sin = scratch.reserve(2 * num_pairs_);
    (this->*read_cos_sin_)(cos_sin, token);
    return cos_sin;
  }

  // `out` may be `in`.
  template <typename Out, typename In>
  WEFT_INLINE void apply(Out* out, const In* in, const float* cos_sin) const {
    const int64_t num_pairs = num_pairs_;
    const auto rotate_pair = [=](Vec first, Vec second, int64_t i) {
      const Vec cos = load(cos_sin + i), sin = load(cos_sin + num_pairs + i);
      return std::pair(first * cos - second * sin, second * cos + first * sin);
    };
    if (is_neox_) {
      for_each_vector(num_pairs, [=](int64_t i, int64_t count) {
        const auto [first, second] =
            rotate_pair(load(in + i, count), load(in + num_pairs + i, count), i);
        store(out + i, first, count);
        store(out + num_pairs + i, second, count);
      });
    } else {
      for_each_vector(num_pairs, [=](int64_t i, int64_t count) {
        const int64_t low = std::min(2 * count, kLanes), high = 2 * count - low;
        const auto [even, odd] = at::vec::deinterleave2(
            load(in + 2 * i, low), high ? load(in + 2 * i + kLanes, high) : Vec(0));
        const auto [first, second] = rotate_pair(even, odd, i);
        const auto [low_half, high_half] = at::vec::interleave2(first, second);
        store(out + 2 * i, low_half, low);
        if (high) store(out + 2 * i + kLanes, high_half, high);
      });
    }
    if (static_cast<void*>(out) != in && 2 * num_pairs < head_size_) {
      convert(out + 2 * num_pairs, in + 2 * num_pairs, head_size_ - 2 * num_pairs);
    }
  }

 private:
  int64_t position(int64_t axis, int64_t token) const {
    return positions_[axis * axis_stride_ + token * token_stride_];
  }

  void assign_axes(at::IntArrayRef sections, bool interleaved) {
    require(sections.size() == 3 && sections[0] + sections[1] + sections[2] == num_pairs_);
    require(std::min({sections[0], sections[1], sections[2]}) >= 0);
    axis_of_channel_.resize(2 * num_pairs_ + kLanes);
    for (int64_t pair = 0; pair < num_pairs_; ++pair) {
      const int64_t axis = interleaved
                               ? (pair < 3 * sections[pair % 3] ? pair % 3 : 0)
                               : (pair >= sections[0]) + (pair >= sections[0] + sections[1]);
      axis_of_channel_[pair] = axis_of_channel_[num_pairs_ + pair] = axis;
    }
  }

  template <typename T>
  void read_cos_sin(float* cos_sin, int64_t token) const {
    const auto row = [&](int64_t axis) {
      return static_cast<const T*>(cache_) + position(axis, token) * cache_stride_;
    };
    convert(cos_sin, row(0), 2 * num_pairs_);
    for (int64_t axis = 1; axis < num_axes_; ++axis) {
      for_each_vector(2 * num_pairs_, [&, axis_row = row(axis)](int64_t i, int64_t count) {
        const Vec uses_axis = load(&axis_of_channel_[i]) == Vec(axis);
        store(cos_sin + i, Vec::blendv(load(cos_sin + i), load(axis_row + i, count), uses_axis));
      });
    }
  }

  int64_t head_size_;
  bool is_neox_;
  int64_t num_axes_, num_pairs_, axis_stride_, token_stride_, cache_stride_;
  const int64_t* positions_;
  const void* cache_;
  void (Rotary::*read_cos_sin_)(float*, int64_t) const;
  std::vector<float> axis_of_channel_;
};

}  // namespace weft
