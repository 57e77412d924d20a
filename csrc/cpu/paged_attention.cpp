// Attention that reads the paged cache in place, with an online softmax over tiles of keys.
//
// The queries that share a KV head form panels. In a prefill each query takes one lane, so the
// softmax needs no work across lanes. A decode has too few queries for that, and gives each key a
// lane. When there are fewer panels than threads could use, their keys are split among threads.
#include <cmath>

#include "requests.h"
#include "tiles.h"

namespace weft::attention {

constexpr int64_t kTileKeys = 96;
constexpr int64_t kMinKeysPerSplit = 4 * kTileKeys;
constexpr float kLowestScore = std::numeric_limits<float>::lowest();

// Turns dot products into scores.
struct Scoring {
  float scale, soft_cap;
  bool causal;
  int64_t window;
  const float* alibi_slopes;

  WEFT_INLINE Vec operator()(Vec dot, Vec distance, Vec slope) const {
    Vec score = dot * Vec(scale);
    if (soft_cap) score = (score / Vec(soft_cap)).tanh() * Vec(soft_cap);
    if (alibi_slopes) score = score - slope * distance.abs();
    if (causal) score = Vec::blendv(score, Vec(-kInfinity), distance < Vec(0));
    if (window) score = Vec::blendv(score, Vec(-kInfinity), distance.abs() >= Vec(window));
    return score;
  }

  // Whether scores between these distances are only scaled.
  bool is_scale_only(int64_t min_distance, int64_t max_distance) const {
    return !soft_cap && !alibi_slopes && (!causal || min_distance >= 0) &&
           (!window || std::max(max_distance, -min_distance) < window);
  }
};

// A panel of a request's queries against a range of its keys. Queries count heads, then tokens.
struct Task {
  int64_t request, kv_head, first_query, num_queries, first_key, end_key;
};

// The online softmax state of each query: maximum score, sum of weights and weighted values.
struct Partial {
  float *row_max, *row_sum, *values;

  static int64_t size(int64_t stride) { return kPanelRows * (2 + stride); }
  Partial(float* memory)
      : row_max(memory), row_sum(row_max + kPanelRows), values(row_sum + kPanelRows) {}
};

template <typename T>
struct Attention {
  Rows<T> out, query;
  PagedCache<T> cache;
  Rows<int32_t> block_table;
  const int32_t *query_start_loc, *seq_lens;
  // A cache entry starts with a key of `head_size` elements, and ends with a value.
  int64_t group_size, head_size, value_size, entry_size;
  Scoring scoring;
  const float* sinks;
  int64_t stride = round_up(value_size, kLanes), value_offset = entry_size - value_size;

  int64_t token(const Task& task, int64_t q) const {
    return query_start_loc[task.request] + (task.first_query + q) / group_size;
  }
  int64_t head(const Task& task, int64_t q) const {
    return task.kv_head * group_size + (task.first_query + q) % group_size;
  }
  int64_t position(const Task& task, int64_t q) const {
    return seq_lens[task.request] - query_start_loc[task.request + 1] + token(task, q);
  }
  float slope(const Task& task, int64_t q) const {
    return scoring.alibi_slopes ? scoring.alibi_slopes[head(task, q)] : 0;
  }

  // Finds `count` cache entries, and repeats the last to fill a vector.
  void find_entries(const T** entries, const Task& task, int64_t first, int64_t count) const {
    const int32_t* block = block_table(task.request) + first / cache.block_size;
    for (int64_t n = 0, offset = first % cache.block_size; n < count; offset = 0) {
      const T* entry = cache.at(*block++, offset, task.kv_head);
      for (; offset < cache.block_size && n < count; ++offset, entry += cache.token_stride) {
        entries[n++] = entry;
      }
    }
    std::fill(entries + count, entries + round_up(count, kLanes), entries[count - 1]);
  }

  void run(const Task& task, Partial partial) const {
    thread_local Scratch scratch;
    const Panel<T> panel{scratch.reserve(kPanelRows * get_padded_words<T>(head_size)),
                         task.num_queries, head_size};
    panel.pack([&](int64_t q) { return query(token(task, q), head(task, q)); });
    std::fill_n(partial.row_max, kPanelRows, kLowestScore);
    std::fill_n(partial.row_sum, kPanelRows, 0.f);
    panel.is_row_major() ? run_row_major(task, panel, partial)
                         : run_transposed(task, panel, partial);
  }

  void run_row_major(const Task& task, const Panel<T>& panel, Partial partial) const {
    std::fill_n(partial.values, task.num_queries * stride, 0.f);
    alignas(kCacheLine) float weights[kMaxRowMajorRows * kTileKeys];
    const T* entries[kTileKeys + kLanes];
    for (int64_t first = task.first_key; first < task.end_key; first += kTileKeys) {
      const int64_t num_keys = std::min(kTileKeys, task.end_key - first);
      const int64_t num_entries = std::min(kTileKeys + kLanes, task.end_key - first);
      find_entries(entries, task, first, num_entries);
      for (int64_t n = 0; n < num_keys; n += kLanes) {
        // The next entries, keys and values both, arrive during these products.
        Prefetcher prefetcher{
            reinterpret_cast<const char*>(entries[std::min(n + kLanes, num_entries - 1)]),
            kCacheLine};
        const char* end = prefetcher.next + kLanes * entry_size * sizeof(T);
        dot_rows(weights + n, kTileKeys, panel, entries + n, prefetcher);
        while (prefetcher.next < end) prefetcher.step();
      }
      for (int64_t q = 0; q < task.num_queries; ++q) {
        update_softmax_row(weights + q * kTileKeys, num_keys, position(task, q) - first,
                           slope(task, q), partial, q);
      }
      for (int64_t q = 0; q < task.num_queries; q += kRowsPerTile) {
        dispatch_constant<kRowsPerTile>(task.num_queries - q, [&](auto count) {
          float* sums = partial.values + q * stride;
          const float* current = weights + q * kTileKeys;
          int64_t i = 0;
          for (; i + 4 * kLanes <= value_size; i += 4 * kLanes) {
            add_values<count, 4>(sums, current, entries, num_keys, i, kLanes);
          }
          for (; i < value_size; i += kLanes) {
            add_values<count, 1>(sums, current, entries, num_keys, i,
                                 std::min(kLanes, value_size - i));
          }
        });
      }
    }
  }

  // Turns one query's dot products with a tile of keys into weights.
  void update_softmax_row(float* row, int64_t num_keys, int64_t distance, float slope,
                          Partial partial, int64_t q) const {
    Vec row_maxes(partial.row_max[q]), row_sums(0);
    for_each_vector(num_keys, [&](int64_t i, int64_t count) {
      const Vec scores =
          scoring(load(row + i), Vec(distance - i) - Vec::arange(0.f, 1.f), Vec(slope));
      const Vec masked = Vec::set(Vec(-kInfinity), scores, count);
      store(row + i, masked);
      row_maxes = at::vec::clamp_min(masked, row_maxes);
    });
    const float row_max = reduce_max(row_maxes), rescale = std::exp(partial.row_max[q] - row_max);
    for (int64_t i = 0; i < num_keys; i += kLanes) {
      const Vec weights = (load(row + i) - Vec(row_max)).exp_u20();
      store(row + i, weights);
      row_sums = row_sums + weights;
    }
    partial.row_max[q] = row_max;
    partial.row_sum[q] = partial.row_sum[q] * rescale + reduce_sum(row_sums);
    float* values = partial.values + q * stride;
    for (int64_t i = 0; i < stride; i += kLanes) store(values + i, load(values + i) * Vec(rescale));
  }

  template <int Queries, int Vectors>
  WEFT_INLINE void add_values(float* out, const float* weights, const T* const* entries,
                              int64_t num_keys, int64_t first, int64_t count) const {
    const auto at = [&](int n) {
      return out + n / Vectors * stride + first + n % Vectors * kLanes;
    };
    Vec sums[Queries * Vectors];
    WEFT_UNROLL for (int n = 0; n < Queries * Vectors; ++n)
      sums[n] = load(at(n));
    for (int64_t key = 0; key < num_keys; ++key) {
      WEFT_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Vec value = load(entries[key] + value_offset + first + v * kLanes, count);
        WEFT_UNROLL for (int q = 0; q < Queries; ++q) {
          Vec& sum = sums[q * Vectors + v];
          sum = at::vec::fmadd(value, Vec(weights[q * kTileKeys + key]), sum);
        }
      }
    }
    WEFT_UNROLL for (int n = 0; n < Queries * Vectors; ++n)
      store(at(n), sums[n]);
  }

  void run_transposed(const Task& task, const Panel<T>& panel, Partial partial) const {
    const int64_t lanes = panel.lanes(), key_stride = get_padded_words<T>(head_size);
    thread_local Scratch staged_scratch, sums_scratch, weights_scratch;
    float* staged = staged_scratch.reserve(kTileKeys * std::max(stride, key_stride));
    float* sums = sums_scratch.reserve(stride * lanes);           // [channel][query]
    float* weights = weights_scratch.reserve(kTileKeys * lanes);  // [key][query]
    std::fill_n(sums, stride * lanes, 0.f);
    float offsets[kPanelRows], lane_slopes[kPanelRows];
    const int64_t earliest = position(task, 0), latest = position(task, task.num_queries - 1);
    for (int64_t lane = 0; lane < lanes; ++lane) {
      const int64_t q = std::min(lane, task.num_queries - 1);
      offsets[lane] = position(task, q) - earliest;
      lane_slopes[lane] = slope(task, q);
    }
    const T* entries[kTileKeys];
    for (int64_t first = task.first_key; first < task.end_key; first += kTileKeys) {
      const int64_t num_keys = std::min(kTileKeys, task.end_key - first);
      find_entries(entries, task, first, num_keys);
      Prefetcher prefetcher{reinterpret_cast<const char*>(entries[num_keys - 1]),
                            2 * sizeof(T) * kPerWord<T>, false};
      for (int64_t n = 0; n < num_keys; ++n)
        to_words(staged + n * key_stride, entries[n], head_size);
      outer_rows<kPaired<T>>(weights, panel.words, lanes,
                             {staged, num_keys, ceil_div(head_size, kPerWord<T>), key_stride, 1},
                             false, prefetcher);
      const bool is_scale_only =
          scoring.scale > 0 &&
          scoring.is_scale_only(earliest - first - num_keys + 1, latest - first);
      for (int64_t lane = 0; lane < lanes; lane += kLanes) {
        float* column = weights + lane;
        const Vec distances = load(offsets + lane) + Vec(earliest - first);
        for (int64_t n = 0; !is_scale_only && n < num_keys; ++n) {
          store(column + n * lanes,
                scoring(load(column + n * lanes), distances - Vec(n), load(lane_slopes + lane)));
        }
        const Vec rescale =
            update_softmax_column(column, lanes, num_keys, is_scale_only ? scoring.scale : 1,
                                  partial.row_max + lane, partial.row_sum + lane);
        for (float* sum = sums + lane; sum < sums + value_size * lanes; sum += lanes) {
          store(sum, load(sum) * rescale);
        }
      }
      stage_values(staged, entries, num_keys);
      prefetcher.stride = 0;
      outer_rows<kPaired<T>>(sums, weights, lanes,
                             {staged, value_size, ceil_div(num_keys, kPerWord<T>), 1, stride}, true,
                             prefetcher);
    }
    Panel<T>::transpose(partial.values, stride, sums, lanes, stride, lanes);
  }

  // Turns a vector of queries' scores, yet to be multiplied by `scale`, into weights, as words.
  // Returns the factor by which earlier weights are rescaled.
  static Vec update_softmax_column(float* column, int64_t lanes, int64_t num_keys, Vec scale,
                                   float* row_maxes, float* row_sums) {
    Vec row_max(-kInfinity);
    for (int64_t n = 0; n < num_keys; ++n)
      row_max = at::vec::clamp_min(load(column + n * lanes), row_max);
    row_max = at::vec::clamp_min(row_max * scale, load(row_maxes));
    const Vec rescale = (load(row_maxes) - row_max).exp_u20();
    Vec row_sum = load(row_sums) * rescale;
    const auto compute_weight = [&](int64_t n) __attribute__((always_inline)) {
      const Vec weight = at::vec::fmsub(load(column + n * lanes), scale, row_max).exp_u20();
      row_sum = row_sum + weight;
      return weight;
    };
    for (int64_t n = 0; n < num_keys; n += kPerWord<T>) {
      Vec word = compute_weight(n);
      if constexpr (kPaired<T>)
        word = pack_bf16_pairs(word, n + 1 < num_keys ? compute_weight(n + 1) : Vec(0));
      store(column + n / kPerWord<T> * lanes, word);
    }
    store(row_maxes, row_max);
    store(row_sums, row_sum);
    return rescale;
  }

  // Values as [step][channel] words, where a step is one key or a pair of them.
  void stage_values(float* words, const T* const* entries, int64_t num_keys) const {
    for (int64_t n = 0; n < num_keys; n += kPerWord<T>, words += stride) {
      // An odd last key is paired with itself, at a weight of zero.
      const T *current = entries[n] + value_offset,
              *next = entries[std::min(n + 1, num_keys - 1)] + value_offset;
      for_each_vector(value_size, [=](int64_t i, int64_t count) {
        const Vec value = load(current + i, count);
        store(words + i, kPaired<T> ? pack_bf16_pairs(value, load(next + i, count)) : value);
      });
    }
  }

  // Merges a panel's `count` adjacent partial results and writes the output.
  void merge_splits(const Task& task, float* partials, int64_t count) const {
    const auto part = [&](int64_t n) { return Partial(partials + n * Partial::size(stride)); };
    for (int64_t q = 0; q < task.num_queries; ++q) {
      float row_max = sinks ? std::max(sinks[head(task, q)], kLowestScore) : kLowestScore;
      for (int64_t n = 0; n < count; ++n) row_max = std::max(row_max, part(n).row_max[q]);
      float row_sum = sinks ? std::exp(sinks[head(task, q)] - row_max) : 0;
      for (int64_t n = 0; n < count; ++n) {
        float& rescale = part(n).row_max[q];
        rescale = rescale == row_max ? 1 : std::exp(rescale - row_max);
        row_sum += part(n).row_sum[q] * rescale;
      }
      T* dst = out(token(task, q), head(task, q));
      for_each_vector(value_size, [&, scale = Vec(row_sum ? 1 / row_sum : 0)](int64_t i,
                                                                              int64_t lanes) {
        Vec sum(0);
        for (int64_t n = 0; n < count; ++n) {
          sum = at::vec::fmadd(load(part(n).values + q * stride + i), Vec(part(n).row_max[q]), sum);
        }
        store(dst + i, sum * scale, lanes);
      });
    }
  }

  std::vector<Task> plan_tasks(int64_t num_reqs, int64_t num_kv_heads) const {
    std::vector<Task> tasks;
    for (int64_t request = 0; request < num_reqs; ++request) {
      const int64_t num_queries =
          (query_start_loc[request + 1] - query_start_loc[request]) * group_size;
      for (int64_t kv_head = 0; kv_head < num_kv_heads; ++kv_head) {
        for (int64_t first = 0; first < num_queries; first += kPanelRows) {
          Task task{request, kv_head,          first, std::min(kPanelRows, num_queries - first),
                    0,       seq_lens[request]};
          const int64_t after = position(task, task.num_queries - 1) + 1;
          if (scoring.causal) task.end_key = after;
          if (scoring.window) {
            task.first_key = std::max<int64_t>(position(task, 0) - scoring.window + 1, 0);
            task.end_key = std::min(task.end_key, after + scoring.window - 1);
          }
          tasks.push_back(task);
        }
      }
    }
    return tasks;
  }

  void run_all(const std::vector<Task>& tasks) const {
    const int64_t num_threads = get_num_threads(), count = tasks.size(),
                  size = Partial::size(stride);
    if (!count) return;
    int64_t max_num_keys = 0, work = 0;
    for (const Task& task : tasks) {
      max_num_keys = std::max(max_num_keys, task.end_key - task.first_key);
      work += std::max<int64_t>(task.end_key - task.first_key, 1) * head_size * task.num_queries;
    }
    const int64_t max_splits = num_threads > 1 ? ceil_div(2 * num_threads, count) : 1;
    const int64_t num_splits = std::clamp<int64_t>(max_num_keys / kMinKeysPerSplit, 1, max_splits);
    thread_local Scratch shared_scratch, local_scratch;
    float* shared = num_splits > 1 ? shared_scratch.reserve(count * num_splits * size) : nullptr;
    parallel_for(count * num_splits, work / (count * num_splits), [&](int64_t begin, int64_t end) {
      for (int64_t n = begin; n < end; ++n) {
        Task task = tasks[n / num_splits];
        const int64_t first = task.first_key, num_keys = task.end_key - first;
        task.first_key = first + num_keys * (n % num_splits) / num_splits;
        task.end_key = first + num_keys * (n % num_splits + 1) / num_splits;
        float* partial = shared ? shared + n * size : local_scratch.reserve(size);
        run(task, partial);
        if (!shared) merge_splits(task, partial, 1);
      }
    });
    for (int64_t n = 0; shared && n < count; ++n)
      merge_splits(tasks[n], shared + n * num_splits * size, num_splits);
  }
};

void require_cache_for(const Tensor& x, const Tensor& cache) {
  require(x.dim() == 3 && cache.dim() == 4 && x.size(2) && cache.size(1) && cache.size(2));
  require(cache, x.scalar_type(), {cache.size(0), cache.size(1), cache.size(2), cache.size(3)});
}

void paged_attention(const Tensor& out, const Tensor& query, const Tensor& kv_cache,
                     const Tensor& block_table, const Tensor& query_start_loc,
                     const Tensor& seq_lens, double scale, bool causal, int64_t window,
                     double soft_cap, const MaybeTensor& alibi_slopes, const MaybeTensor& sinks) {
  for (const Tensor* x : {&query, &out}) require_cache_for(*x, kv_cache);
  const int64_t head_size = query.size(2), value_size = out.size(2), entry_size = kv_cache.size(3);
  require(entry_size == head_size + value_size ||
          (entry_size == head_size && value_size < head_size));
  const int64_t num_heads = query.size(1), num_kv_heads = kv_cache.size(1),
                num_reqs = seq_lens.numel();
  require(num_heads % num_kv_heads == 0 && block_table.dim() == 2 && window >= 0);
  for (const Tensor* x : {&query, &out})
    require(*x, query.scalar_type(), {query.size(0), num_heads, x->size(2)});
  require(block_table, at::kInt, {num_reqs, block_table.size(1)});
  require(query_start_loc, at::kInt, {num_reqs + 1});
  require(seq_lens, at::kInt, {num_reqs});
  for (const MaybeTensor* x : {&alibi_slopes, &sinks}) {
    if (*x) require(**x, at::kFloat, {num_heads});
  }
  const int32_t *start_data = data<int32_t>(query_start_loc),
                *seq_len_data = data<int32_t>(seq_lens);
  for (int64_t r = 0; r < num_reqs; ++r) {
    check_query_range(start_data, r, query.size(0));
    TORCH_CHECK_INDEX(
        0 <= seq_len_data[r] && seq_len_data[r] <= block_table.size(1) * kv_cache.size(2),
        "seq_len=", seq_len_data[r], " is outside the block table");
  }
  // Lengths are int32, so a larger window masks nothing, and would overflow in `plan_tasks`.
  if (window > std::numeric_limits<int32_t>::max()) window = 0;
  const Scoring scoring{float(scale), float(soft_cap), causal, window, data<float>(alibi_slopes)};
  dispatch_dtype(query.scalar_type(), [&]<typename T>() {
    const Attention<T> attention{out,
                                 query,
                                 kv_cache,
                                 block_table,
                                 start_data,
                                 seq_len_data,
                                 num_heads / num_kv_heads,
                                 head_size,
                                 value_size,
                                 entry_size,
                                 scoring,
                                 data<float>(sinks)};
    attention.run_all(attention.plan_tasks(num_reqs, num_kv_heads));
  });
}
WEFT_EXPORT(paged_attention)

void write_kv_cache(const Tensor& kv_cache, const Tensor& key, const Tensor& value,
                    const Tensor& slot_mapping) {
  for (const Tensor* x : {&key, &value}) require_cache_for(*x, kv_cache);
  const int64_t num_heads = kv_cache.size(1), head_size = key.size(2), value_size = value.size(2);
  require(kv_cache.size(3) == head_size + value_size);
  for (const Tensor* x : {&key, &value})
    require(*x, key.scalar_type(), {key.size(0), num_heads, x->size(2)});
  require(slot_mapping, at::kLong, {std::min(slot_mapping.numel(), key.size(0))});
  dispatch_dtype(key.scalar_type(), [&]<typename T>() {
    const PagedCache<T> cache(kv_cache);
    const Rows<T> key_rows(key), values(value);
    const int64_t* slots = data<int64_t>(slot_mapping);
    const int64_t cost = num_heads * (head_size + value_size);
    parallel_for(slot_mapping.numel(), cost, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        for (int64_t head = 0; slots[token] >= 0 && head < num_heads; ++head) {
          T* entry = cache.slot(slots[token], head);
          std::memcpy(entry, key_rows(token, head), head_size * sizeof(T));
          std::memcpy(entry + head_size, values(token, head), value_size * sizeof(T));
        }
      }
    });
  });
}
WEFT_EXPORT(write_kv_cache)

}  // namespace weft::attention
