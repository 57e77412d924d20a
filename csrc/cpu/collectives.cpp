// Collectives over shared memory, in chunks small enough to pass between cores through the cache.
//
// All are one loop: each rank sends each owner its input for that owner's shard, the owner reduces
// them, and the others gather its result while the next chunk is in flight. Inputs are added in
// fp32 in the order of ranks, by the owner alone, so every rank gets the same bits.
#ifdef __linux__

#include <c10/util/hash.h>

#include "norm.h"
#include "segment.h"

namespace weft::collectives {

// One chunk's inputs, from every rank.
using RankInputs = c10::SmallVector<const char*, 16>;
// Computes `count` units of this rank's shard, from its unit `first` on, into `dst`.
using ChunkFunction =
    c10::function_ref<void(char* dst, const RankInputs&, int64_t first, int64_t count)>;

void copy(char* dst, const char* src, int64_t bytes) {
  parallel_for(bytes, 1, [=](int64_t begin, int64_t end) {
    std::memcpy(dst + begin, src + begin, end - begin);
  });
}

// Rank r owns `sizes[r]` units of `unit_bytes` bytes. Inputs are scattered from `full_input`, if
// given. Results go to every rank's `full_output`, if given, or else to the owner's `shard_output`.
void run_pipeline(Segment& segment, at::IntArrayRef sizes, int64_t unit_bytes,
                  const char* full_input, char* full_output, char* shard_output,
                  ChunkFunction compute) {
  const int64_t rank = segment.rank, world_size = segment.world_size,
                chunk_size = segment.slot_bytes / unit_bytes;
  require(chunk_size > 0);
  c10::SmallVector<int64_t, 17> starts = {0};
  uint64_t call_hash = c10::hash_combine(unit_bytes, 2 * bool(full_input) + bool(full_output));
  for (int64_t size : sizes) {
    starts.push_back(starts.back() + size);
    call_hash = c10::hash_combine(call_hash, size);
  }
  const int64_t num_chunks = ceil_div(*std::max_element(sizes.begin(), sizes.end()), chunk_size);
  const auto get_num_units = [&](int64_t owner, int64_t n) {
    return std::clamp<int64_t>(sizes[owner] - n * chunk_size, 0, chunk_size);
  };
  const auto get_offset = [&](int64_t owner, int64_t n) {
    return (starts[owner] + n * chunk_size) * unit_bytes;
  };
  RankInputs inputs(world_size);

  // Step n sends chunk n, computes chunk n - 1, and then gathers the other ranks' results for it.
  for (int64_t n = full_input ? 0 : 1; n <= num_chunks; ++n) {
    for (int64_t peer = 0; full_input && peer < world_size; ++peer) {
      if (peer != rank)
        copy(segment.get_send_buffer(peer), full_input + get_offset(peer, n),
             get_num_units(peer, n) * unit_bytes);
    }
    if (const int64_t count = n ? get_num_units(rank, n - 1) : 0) {
      for (int64_t peer = 0; full_input && peer < world_size; ++peer) {
        inputs[peer] = peer == rank ? full_input + get_offset(rank, n - 1)
                                    : segment.get_recv_buffer(peer, rank);
      }
      char* dst = full_output ? full_output + get_offset(rank, n - 1)
                              : shard_output + (n - 1) * chunk_size * unit_bytes;
      compute(dst, inputs, (n - 1) * chunk_size, count);
      if (full_output) copy(segment.get_send_buffer(rank), dst, count * unit_bytes);
    }
    if (n == num_chunks && !full_output) break;
    segment.exchange(call_hash);
    for (int64_t peer = 0; n && full_output && peer < world_size; ++peer) {
      if (peer != rank)
        copy(full_output + get_offset(peer, n - 1), segment.get_recv_buffer(peer, peer),
             get_num_units(peer, n - 1) * unit_bytes);
    }
  }
}

template <typename T>
WEFT_INLINE Vec sum_inputs(const char* const* inputs, int64_t world_size, int64_t i,
                           int64_t count) {
  Vec sum = load(reinterpret_cast<const T*>(inputs[0]) + i, count);
  for (int64_t r = 1; r < world_size; ++r)
    sum = sum + load(reinterpret_cast<const T*>(inputs[r]) + i, count);
  return sum;
}

void run_sum(Segment& segment, at::IntArrayRef sizes, const Tensor& x, char* full_output,
             char* shard_output) {
  dispatch_dtype(x.scalar_type(), [&]<typename T>() {
    run_pipeline(segment, sizes, sizeof(T), data<char>(x), full_output, shard_output,
                 [](char* dst, const RankInputs& inputs, int64_t, int64_t count) {
                   parallel_for(count, 1, [&](int64_t begin, int64_t end) {
                     for_each_vector(end - begin,
                                     [=, src = inputs.data(), world_size = inputs.size()](
                                         int64_t i, int64_t n) {
                                       store(reinterpret_cast<T*>(dst) + begin + i,
                                             sum_inputs<T>(src, world_size, begin + i, n), n);
                                     });
                   });
                 });
  });
}

// Shard sizes of ceil(total / world_size); the last ones may be smaller or zero.
at::DimVector split_evenly(int64_t total, int64_t world_size) {
  at::DimVector sizes(world_size);
  const int64_t part = ceil_div(total, world_size);
  for (int64_t r = 0; r < world_size; ++r)
    sizes[r] = std::clamp<int64_t>(total - r * part, 0, part);
  return sizes;
}

// A new tensor like `x`, but of `num_rows` rows, of which those from `num_valid_rows` on are zero.
Tensor allocate_rows(const Tensor& x, int64_t num_rows, int64_t num_valid_rows) {
  at::DimVector shape(x.sizes());
  shape[0] = num_rows;
  Tensor out = allocate(shape, x.scalar_type());
  const int64_t row_bytes = num_rows ? out.nbytes() / num_rows : 0;
  std::fill_n(data<char>(out) + num_valid_rows * row_bytes, (num_rows - num_valid_rows) * row_bytes,
              0);
  return out;
}

// The element count of each rank's shard of `x`, and the total row count.
std::pair<at::DimVector, int64_t> get_shard_sizes(const Tensor& x, at::IntArrayRef shard_rows,
                                                  const Segment& segment) {
  require(x.dim() && x.is_contiguous() && int64_t(shard_rows.size()) == segment.world_size);
  at::DimVector sizes;
  int64_t total = 0;
  for (int64_t count : shard_rows) {
    require(count >= 0);
    sizes.push_back(count * c10::multiply_integers(x.sizes().slice(1)));
    total += count;
  }
  return {sizes, total};
}

Tensor all_reduce(const Tensor& memory, at::IntArrayRef link, const Tensor& x) {
  Segment segment(memory, link);
  require(x.is_contiguous());
  Tensor out = allocate(x.sizes(), x.scalar_type());
  if (x.numel())
    run_sum(segment, split_evenly(x.numel(), segment.world_size), x, data<char>(out), nullptr);
  return out;
}
WEFT_EXPORT(all_reduce)

Tensor reduce_scatter(const Tensor& memory, at::IntArrayRef link, const Tensor& x,
                      at::IntArrayRef shard_rows, int64_t padded_rows) {
  Segment segment(memory, link);
  const auto [sizes, total] = get_shard_sizes(x, shard_rows, segment);
  require(total == x.size(0) && shard_rows[segment.rank] <= padded_rows);
  Tensor out = allocate_rows(x, padded_rows, shard_rows[segment.rank]);
  if (x.numel()) run_sum(segment, sizes, x, nullptr, data<char>(out));
  return out;
}
WEFT_EXPORT(reduce_scatter)

Tensor all_gather(const Tensor& memory, at::IntArrayRef link, const Tensor& shard,
                  at::IntArrayRef shard_rows) {
  Segment segment(memory, link);
  const auto [sizes, total] = get_shard_sizes(shard, shard_rows, segment);
  require(shard_rows[segment.rank] <= shard.size(0));
  Tensor out = allocate_rows(shard, total, total);
  const int64_t unit_bytes = shard.element_size();
  run_pipeline(segment, sizes, unit_bytes, nullptr, data<char>(out), nullptr,
               [&](char* dst, const RankInputs&, int64_t first, int64_t count) {
                 copy(dst, data<char>(shard) + first * unit_bytes, count * unit_bytes);
               });
  return out;
}
WEFT_EXPORT(all_gather)

std::tuple<Tensor, Tensor> reduce_scatter_norm_gather(const Tensor& memory, at::IntArrayRef link,
                                                      const Tensor& x, const Tensor& residual,
                                                      const MaybeTensor& gamma, double epsilon,
                                                      double scale) {
  Segment segment(memory, link);
  require(x.dim() == 2 && x.numel() && x.is_contiguous());
  const int64_t hidden_size = x.size(1);
  const at::DimVector shard_rows = split_evenly(x.size(0), segment.world_size);
  require(residual, x.scalar_type(), {shard_rows[0], hidden_size});
  thread_local Scratch gamma_floats, row_scratch;
  const Norm norm = make_norm(hidden_size, epsilon, gamma, gamma_floats);
  Tensor y = allocate(x.sizes(), x.scalar_type());
  Tensor residual_out = allocate_rows(x, shard_rows[0], shard_rows[segment.rank]);
  dispatch_dtype(x.scalar_type(), [&]<typename T>() {
    const Rows<T> residuals(residual), residual_outs(residual_out);
    run_pipeline(
        segment, shard_rows, hidden_size * sizeof(T), data<char>(x), data<char>(y), nullptr,
        [&](char* dst, const RankInputs& inputs, int64_t first, int64_t count) {
          parallel_for(count, hidden_size, [&](int64_t begin, int64_t end) {
            float* row_buffer = row_scratch.reserve(hidden_size);
            for (int64_t row = begin; row < end; ++row) {
              const T* residual_row = residuals(first + row);
              T* residual_out_row = residual_outs(first + row);
              // Rounds where separate ops would, so that fusing changes no result.
              norm(reinterpret_cast<T*>(dst) + row * hidden_size, row_buffer,
                   [=, src = inputs.data(), world_size = inputs.size()](int64_t i, int64_t n) {
                     Vec sum =
                         round_to<T>(sum_inputs<T>(src, world_size, row * hidden_size + i, n));
                     if (scale != 1) sum = round_to<T>(sum * Vec(scale));
                     sum = sum + load(residual_row + i, n);
                     store(residual_out_row + i, sum, n);
                     return sum;
                   });
            }
          });
        });
  });
  return {y, residual_out};
}
WEFT_EXPORT(reduce_scatter_norm_gather)

}  // namespace weft::collectives

#endif
