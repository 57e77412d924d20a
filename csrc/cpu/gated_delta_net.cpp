// The gated delta net's convolution and recurrence. A task is one request's tokens, in order, on a
// range of channels or on one head. It reads its state once, keeps it in fp32, and writes it once.
#include <cmath>

#include "requests.h"

namespace weft::recurrent {

// The batch's requests, validated against `num_tokens` and the state's slots.
struct Requests {
  int64_t count;
  const int32_t *slots, *starts;
  const bool* has_initial_state;

  Requests(int64_t num_tokens, const Tensor& state, const Tensor& state_indices,
           const Tensor& query_start_loc, const Tensor& has_initial_state_tensor)
      : count(state_indices.numel()),
        slots(data<int32_t>(state_indices)),
        starts(data<int32_t>(query_start_loc)),
        has_initial_state(data<bool>(has_initial_state_tensor)) {
    require(state_indices, at::kInt, {count});
    require(query_start_loc, at::kInt, {count + 1});
    require(has_initial_state_tensor, at::kBool, {count});
    for (int64_t r = 0; r < count; ++r) {
      check_query_range(starts, r, num_tokens);
      TORCH_CHECK_INDEX(0 <= slots[r] && slots[r] < state.size(0), "state_indices[", r,
                        "]=", slots[r], " is outside the state's slots");
    }
  }

  // Calls body(request, part) for `num_parts` parts of each request that has tokens. `cost` is the
  // work of one token in one part.
  void for_each_part(int64_t num_parts, int64_t cost,
                     c10::function_ref<void(int64_t, int64_t)> body) const {
    if (!count) return;
    const int64_t mean_cost = ceil_div(starts[count] - starts[0], count) * cost;
    // Adjacent tasks belong to different requests, so that threads share a long prefill.
    parallel_for(count * num_parts, mean_cost, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t request = task % count;
        if (starts[request] < starts[request + 1]) body(request, task / count);
      }
    });
  }
};

constexpr int64_t kChannelsPerTask = 256;

void causal_conv1d(const Tensor& out, const Tensor& x, const Tensor& weight, const Tensor& state,
                   const Tensor& state_indices, const Tensor& query_start_loc,
                   const Tensor& has_initial_state) {
  require(x.dim() == 2 && weight.dim() == 2 && state.dim() == 3);
  const int64_t num_channels = x.size(1), kernel_size = weight.size(1);
  for (const Tensor* tensor : {&x, &out}) require(*tensor, x.scalar_type(), x.sizes());
  require(weight, x.scalar_type(), {num_channels, kernel_size});
  require(state, state.scalar_type(), {state.size(0), kernel_size - 1, num_channels});
  const Requests requests(x.size(0), state, state_indices, query_start_loc, has_initial_state);

  dispatch_dtype(x.scalar_type(), [&]<typename T>() {
    dispatch_dtype(state.scalar_type(), [&]<typename S>() {
      const Rows<T> inputs(x), outputs(out), weights(weight);
      const Rows<S> states(state);
      const auto run_task = [&](int64_t request, int64_t part) {
        const int64_t first = part * kChannelsPerTask, slot = requests.slots[request],
                      size = std::min(kChannelsPerTask, num_channels - first);
        // Both are [kernel_size][channel]. The window's last row is the current token's.
        thread_local Scratch scratch;
        float* taps = scratch.reserve(2 * kernel_size * kChannelsPerTask);
        float* window = taps + kernel_size * kChannelsPerTask;
        std::fill_n(taps, 2 * kernel_size * kChannelsPerTask, 0.f);
        for (int64_t k = 0; k < kernel_size; ++k) {
          for (int64_t i = 0; i < size; ++i) taps[k * kChannelsPerTask + i] = weights(first + i)[k];
          if (k && requests.has_initial_state[request])
            convert(window + k * kChannelsPerTask, states(slot, k - 1) + first, size);
        }
        for (int64_t t = requests.starts[request]; t < requests.starts[request + 1]; ++t) {
          for_each_vector(size, [&](int64_t i, int64_t count) {
            Vec sum(0);
            for (int64_t k = 0, offset = i; k < kernel_size; ++k, offset += kChannelsPerTask) {
              const Vec row = k + 1 < kernel_size ? load(window + offset + kChannelsPerTask)
                                                  : load(inputs(t) + first + i, count);
              store(window + offset, row);
              sum = at::vec::fmadd(row, load(taps + offset), sum);
            }
            store(outputs(t) + first + i, sum / (Vec(1) + sum.neg().exp()), count);
          });
        }
        for (int64_t k = 1; k < kernel_size; ++k)
          convert(states(slot, k - 1) + first, window + k * kChannelsPerTask, size);
      };
      requests.for_each_part(ceil_div(num_channels, kChannelsPerTask),
                             4 * kernel_size * kChannelsPerTask, run_task);
    });
  });
}
WEFT_EXPORT(causal_conv1d)

// A state's columns are independent. A tile of them stays in the L1 cache for a chunk of tokens.
constexpr int kTileVectors = 4;
constexpr int64_t kTileColumns = kTileVectors * kLanes, kChunkTokens = 16;
constexpr float kL2NormEpsilon = 1e-6f;

template <typename T>
void normalize(float* dst, const T* src, int64_t size, float scale) {
  Vec squares(0);
  for_each_vector(size, [&](int64_t i, int64_t count) {
    const Vec x = load(src + i, count);
    squares = at::vec::fmadd(x, x, squares);
  });
  const Vec factor(scale / std::sqrt(reduce_sum(squares) + kL2NormEpsilon));
  for_each_vector(size, [&](int64_t i, int64_t count) {
    store(dst + i, load(src + i, count) * factor, count);
  });
}

// One token's update of a [key_size][kTileColumns] tile. `row` holds its value, and then its output.
inline void update_tile(float* tile, float* row, const float* query, const float* key,
                        int64_t key_size, Vec decay, Vec beta) {
  Vec deltas[kTileVectors], sums[kTileVectors];
  WEFT_UNROLL for (int v = 0; v < kTileVectors; ++v)
    sums[v] = Vec(0);
  for (int64_t k = 0; k < key_size; ++k) {
    WEFT_UNROLL for (int v = 0; v < kTileVectors; ++v)
      sums[v] = at::vec::fmadd(load(tile + k * kTileColumns + v * kLanes), Vec(key[k]), sums[v]);
  }
  WEFT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
    deltas[v] = (load(row + v * kLanes) - sums[v] * decay) * beta;
    sums[v] = Vec(0);
  }
  for (int64_t k = 0; k < key_size; ++k, tile += kTileColumns) {
    const Vec key_element(key[k]), query_element(query[k]);
    WEFT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Vec updated = at::vec::fmadd(key_element, deltas[v], load(tile + v * kLanes) * decay);
      store(tile + v * kLanes, updated);
      sums[v] = at::vec::fmadd(updated, query_element, sums[v]);
    }
  }
  WEFT_UNROLL for (int v = 0; v < kTileVectors; ++v)
    store(row + v * kLanes, sums[v]);
}

// Copies a head's state, of any dtype, to its fp32 tiles or back.
template <bool ToTiles>
void copy_state(float* tiles, const Tensor& state, int64_t slot, int64_t head) {
  const int64_t key_size = state.size(2), value_size = state.size(3), stride = state.stride(2);
  dispatch_dtype(state.scalar_type(), [&]<typename S>() {
    S* row = Rows<S>(state)(slot, head);
    for (int64_t k = 0; k < key_size; ++k, row += stride) {
      for (int64_t first = 0; first < value_size; first += kTileColumns) {
        float* tile_row = tiles + first * key_size + k * kTileColumns;
        const int64_t size = std::min(kTileColumns, value_size - first);
        ToTiles ? convert(tile_row, row + first, size) : convert(row + first, tile_row, size);
      }
    }
  });
}

void gated_delta_rule(const Tensor& out, const Tensor& query, const Tensor& key,
                      const Tensor& value, const Tensor& a, const Tensor& b, const Tensor& a_log,
                      const Tensor& dt_bias, const Tensor& state, const Tensor& state_indices,
                      const Tensor& query_start_loc, const Tensor& has_initial_state) {
  require(query.dim() == 3 && value.dim() == 3 && state.dim() == 4 && query.size(1));
  const int64_t num_tokens = query.size(0), key_size = query.size(2), num_heads = value.size(1),
                value_size = value.size(2), group_size = num_heads / query.size(1);
  const auto dtype = query.scalar_type();
  require(num_heads % query.size(1) == 0);
  for (const Tensor* x : {&query, &key}) require(*x, dtype, query.sizes());
  for (const Tensor* x : {&value, &out}) require(*x, dtype, {num_tokens, num_heads, value_size});
  for (const Tensor* x : {&a, &b}) require(*x, dtype, {num_tokens, num_heads});
  require(state, state.scalar_type(), {state.size(0), num_heads, key_size, value_size});
  dispatch_dtype(state.scalar_type(), []<typename>() {});  // Throws before any task writes.
  thread_local Scratch a_log_scratch, dt_bias_scratch;
  const float *a_logs = convert_to_floats(a_log, num_heads, a_log_scratch),
              *dt_biases = convert_to_floats(dt_bias, num_heads, dt_bias_scratch);
  const Requests requests(num_tokens, state, state_indices, query_start_loc, has_initial_state);

  dispatch_dtype(dtype, [&]<typename T>() {
    const Rows<T> outputs(out), queries(query), keys(key), values(value), as(a), bs(b);
    const int64_t tiles_size = key_size * round_up(value_size, kTileColumns);
    const auto run_task = [&](int64_t request, int64_t head) {
      thread_local Scratch scratch;
      float* tiles = scratch.reserve(tiles_size + 2 * kChunkTokens * key_size);
      float *unit_queries = tiles + tiles_size, *unit_keys = unit_queries + kChunkTokens * key_size;
      const bool has_state = requests.has_initial_state[request];
      if (!has_state || value_size % kTileColumns) std::fill_n(tiles, tiles_size, 0.f);
      if (has_state) copy_state<true>(tiles, state, requests.slots[request], head);
      const int64_t end = requests.starts[request + 1];
      for (int64_t start = requests.starts[request]; start < end; start += kChunkTokens) {
        const int64_t count = std::min(kChunkTokens, end - start);
        float decays[kChunkTokens], betas[kChunkTokens];
        for (int64_t n = 0; n < count; ++n) {
          normalize(unit_queries + n * key_size, queries(start + n, head / group_size), key_size,
                    1 / std::sqrt(float(key_size)));
          normalize(unit_keys + n * key_size, keys(start + n, head / group_size), key_size, 1);
          const float step = float(*as(start + n, head)) + dt_biases[head];
          const float softplus = std::max(step, 0.f) + std::log1p(std::exp(-std::abs(step)));
          decays[n] = std::exp(-std::exp(a_logs[head]) * softplus);
          betas[n] = 1 / (1 + std::exp(-float(*bs(start + n, head))));
        }
        for (int64_t first = 0; first < value_size; first += kTileColumns) {
          const int64_t size = std::min(kTileColumns, value_size - first);
          for (int64_t n = 0; n < count; ++n) {
            float row[kTileColumns] = {};
            convert(row, values(start + n, head) + first, size);
            update_tile(tiles + first * key_size, row, unit_queries + n * key_size,
                        unit_keys + n * key_size, key_size, Vec(decays[n]), Vec(betas[n]));
            convert(outputs(start + n, head) + first, row, size);
          }
        }
      }
      copy_state<false>(tiles, state, requests.slots[request], head);
    };
    requests.for_each_part(num_heads, 3 * tiles_size, run_task);
  });
}
WEFT_EXPORT(gated_delta_rule)

}  // namespace weft::recurrent
