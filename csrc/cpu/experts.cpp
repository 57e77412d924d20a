// A mixture of experts. Tokens are grouped by expert, so each chosen expert's weights are read
// once. Threads split blocks of every expert's columns; a token's results are summed last.
#include <numbers>

#include "matmul.h"

namespace weft::moe {

// Bounds the scratch memory of a long prefill.
constexpr int64_t kMaxChunkTokens = 1024;

// A function of the gate and up projections.
using Activation = Vec (*)(Vec, Vec);

Vec multiply_by_sigmoid(Vec x, Vec z) { return x / (Vec(1) + z.neg().exp_u20()); }

Activation get_activation(std::string_view name) {
  using std::numbers::sqrt2_v;
  if (name == "silu") return [](Vec x, Vec up) { return multiply_by_sigmoid(x, x) * up; };
  if (name == "gelu") {
    return [](Vec x, Vec up) {
      return x * Vec(.5f) * (Vec(1) + (x / Vec(sqrt2_v<float>)).erf()) * up;
    };
  }
  if (name == "swigluoai") {
    return [](Vec x, Vec up) {
      const Vec limit(7), gate = at::vec::clamp_max(x, limit);
      return multiply_by_sigmoid(gate, Vec(1.702f) * gate) *
             (at::vec::clamp(up, limit.neg(), limit) + Vec(1));
    };
  }
  require(name == "gelu_tanh");
  // (1 + tanh(z)) / 2 is sigmoid(2z).
  return [](Vec x, Vec up) {
    const Vec coefficient(2 * sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>);
    return multiply_by_sigmoid(x, coefficient * (x + Vec(0.044715f) * x * x * x)) * up;
  };
}

// One expert's range of the sorted (token, expert) pairs, and of the panels.
struct Group {
  int64_t expert, first_pair, first_panel, end_panel;
};

// Splits the concatenation of `even` and `odd`, `size` elements each, by the parity of the index.
void deinterleave(float* even, float* odd, int64_t size) {
  float pairs[2 * kBlockRows];
  std::copy_n(odd, size, std::copy_n(even, size, pairs));
  for (int64_t i = 0; i < size; ++i) even[i] = pairs[2 * i], odd[i] = pairs[2 * i + 1];
}

template <typename T, typename Operand>
struct Experts {
  WeightMatrix w13, w2;
  const T *w13_bias, *w2_bias;
  int64_t num_local_experts, hidden_size, intermediate_size, top_k;
  int64_t interleave_size;  // gate and up rows alternate in chunks of this size
  bool up_first;
  Activation activation;

  void run(T* out, const T* x, const float* topk_weights, const int32_t* experts,
           int64_t num_tokens) const {
    thread_local Scratch packed, intermediate_scratch, result_scratch, words0, words1;
    std::vector<int64_t> starts(num_local_experts + 1), sorted_pairs(num_tokens * top_k);
    for (int64_t i = 0; i < num_tokens * top_k; ++i) {
      if (experts[i] >= 0) ++starts[experts[i] + 1];
    }
    std::vector<Group> groups;
    std::vector<Panel<Operand>> panels;
    for (int64_t expert = 0; expert < num_local_experts;
         starts[expert + 1] += starts[expert], ++expert) {
      if (!starts[expert + 1]) continue;
      const int64_t first_panel = panels.size();
      add_panels(panels, starts[expert + 1], hidden_size);
      groups.push_back({expert, starts[expert], first_panel, int64_t(panels.size())});
    }
    const int64_t num_local_pairs = starts[num_local_experts];
    for (int64_t i = 0; i < num_tokens * top_k; ++i) {
      if (experts[i] >= 0) sorted_pairs[starts[experts[i]]++] = i;
    }

    T* intermediate = intermediate_scratch.reserve<T>(num_local_pairs * intermediate_size);
    pack_panels<T>(panels, packed,
                   [&](int64_t row) { return x + sorted_pairs[row] / top_k * hidden_size; });
    // Where single rows alternate, a block's rows are one range, which is multiplied in two parts.
    const bool is_pairwise = interleave_size == 1;
    for_each_block(groups, intermediate_size, is_pairwise ? intermediate_size : interleave_size,
                   2 * hidden_size, [&](const Group& group, int64_t first, int64_t size) {
                     const int64_t row0 = 2 * first - first % interleave_size;
                     const int64_t row1 = row0 + (is_pairwise ? size : interleave_size);
                     WeightBlock<Operand> block0(w13, group.expert, row0, size, words0),
                         block1(w13, group.expert, row1, size, words1);
                     alignas(kCacheLine) float sums0[kPanelRows * kBlockRows],
                         sums1[kPanelRows * kBlockRows];
                     T* dst = intermediate + group.first_pair * intermediate_size + first;
                     for (int64_t p = group.first_panel; p < group.end_panel; ++p) {
                       block0.multiply(sums0, panels[p], w13_bias);
                       block1.multiply(sums1, panels[p], w13_bias);
                       for (int64_t m = 0; m < panels[p].num_rows; ++m, dst += intermediate_size) {
                         float *gates = sums0 + m * kBlockRows, *ups = sums1 + m * kBlockRows;
                         if (is_pairwise) deinterleave(gates, ups, size);
                         if (up_first) std::swap(gates, ups);
                         for_each_vector(size, [&](int64_t i, int64_t n) {
                           store(dst + i, activation(load(gates + i), load(ups + i)), n);
                         });
                       }
                     }
                   });

    float* results = result_scratch.reserve(num_tokens * top_k * hidden_size);
    for (auto& panel : panels) panel.in_features = intermediate_size;
    pack_panels<T>(panels, packed,
                   [&](int64_t row) { return intermediate + row * intermediate_size; });
    for_each_block(groups, hidden_size, hidden_size, intermediate_size,
                   [&](const Group& group, int64_t first, int64_t size) {
                     WeightBlock<Operand> block(w2, group.expert, first, size, words0);
                     alignas(kCacheLine) float sums[kPanelRows * kBlockRows];
                     const int64_t* pair = &sorted_pairs[group.first_pair];
                     for (int64_t p = group.first_panel; p < group.end_panel; ++p) {
                       block.multiply(sums, panels[p], w2_bias);
                       for (int64_t m = 0; m < panels[p].num_rows; ++m) {
                         convert(results + *pair++ * hidden_size + first, sums + m * kBlockRows,
                                 size);
                       }
                     }
                   });

    parallel_for(num_tokens, top_k * hidden_size, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        for_each_vector(hidden_size, [&](int64_t i, int64_t n) {
          Vec sum(0);
          for (int64_t c = token * top_k; c < (token + 1) * top_k; ++c) {
            if (experts[c] >= 0)
              sum =
                  at::vec::fmadd(load(results + c * hidden_size + i, n), Vec(topk_weights[c]), sum);
          }
          store(out + token * hidden_size + i, sum, n);
        });
      }
    });
  }

  // No block spans two chunks of `interleave_size` columns.
  static void for_each_block(const std::vector<Group>& groups, int64_t num_columns,
                             int64_t interleave_size, int64_t cost,
                             c10::function_ref<void(const Group&, int64_t, int64_t)> body) {
    const int64_t num_chunks = num_columns / interleave_size;
    parallel_for_blocks(groups.size() * num_chunks, interleave_size, cost,
                        [&](int64_t n, int64_t first, int64_t size) {
                          body(groups[n / num_chunks], n % num_chunks * interleave_size + first,
                               size);
                        });
  }
};

// Reads a contiguous int32 or int64 tensor.
int64_t read_index(const Tensor& indices, int64_t offset) {
  return indices.scalar_type() == at::kLong ? data<int64_t>(indices)[offset]
                                            : data<int32_t>(indices)[offset];
}

void require_indices(const Tensor& indices, at::IntArrayRef shape) {
  require_contiguous(indices, indices.scalar_type() == at::kLong ? at::kLong : at::kInt, shape);
}

// Each expert id as an index among this rank's `num_local_experts` experts, or -1.
std::vector<int32_t> map_to_local_experts(const Tensor& topk_ids, const MaybeTensor& expert_map,
                                          int64_t num_local_experts) {
  const int64_t num_experts = expert_map ? expert_map->numel() : num_local_experts;
  if (expert_map) require_indices(*expert_map, {num_experts});
  std::vector<int32_t> local(topk_ids.numel());
  for (size_t pair = 0; pair < local.size(); ++pair) {
    int64_t id = read_index(topk_ids, pair);
    TORCH_CHECK_VALUE(id < num_experts, "a topk_ids entry is not below the number of experts, ",
                      num_experts);
    if (expert_map && id >= 0) id = read_index(*expert_map, id);
    TORCH_CHECK_VALUE(id < num_local_experts,
                      "an expert_map entry is not below the local expert count, ",
                      num_local_experts);
    local[pair] = std::max<int64_t>(id, -1);
  }
  return local;
}

void quantized_experts(const Tensor& out, const Tensor& x, const Tensor& topk_weights,
                       const Tensor& topk_ids, const Tensor& w13, const MaybeTensor& w13_scale,
                       const MaybeTensor& w13_bias, const Tensor& w2, const MaybeTensor& w2_scale,
                       const MaybeTensor& w2_bias, int64_t block_n, int64_t block_k,
                       std::string_view activation, const MaybeTensor& expert_map,
                       int64_t interleave_size, bool up_first) {
  require(x.dim() == 2 && w2.dim() == 3 && topk_ids.dim() == 2 && topk_ids.size(1));
  const int64_t num_tokens = x.size(0), hidden_size = x.size(1), top_k = topk_ids.size(1);
  const int64_t num_local_experts = w2.size(0),
                intermediate_size = w2.size(2) * WeightMatrix::get_pack_factor(w2);
  const auto dtype = x.scalar_type();
  for (const Tensor* rows : {&x, &out}) require_contiguous(*rows, dtype, x.sizes());
  const WeightMatrix w13_matrix(w13, {num_local_experts, 2 * intermediate_size, hidden_size}, dtype,
                                w13_scale, block_n, block_k);
  const WeightMatrix w2_matrix(w2, {num_local_experts, hidden_size, intermediate_size}, dtype,
                               w2_scale, block_n, block_k);
  require(w13_matrix.dtype == w2_matrix.dtype);
  if (w13_bias) require_contiguous(*w13_bias, dtype, {num_local_experts, 2 * intermediate_size});
  if (w2_bias) require_contiguous(*w2_bias, dtype, {num_local_experts, hidden_size});
  require_contiguous(topk_weights, at::kFloat, {num_tokens, top_k});
  require_indices(topk_ids, {num_tokens, top_k});
  require(interleave_size == 0 ||
          (interleave_size > 0 && intermediate_size % interleave_size == 0));
  const std::vector<int32_t> local = map_to_local_experts(topk_ids, expert_map, num_local_experts);
  dispatch_operand(dtype, w13_matrix, [&]<typename T, typename Operand>() {
    const Experts<T, Operand> moe{w13_matrix,
                                  w2_matrix,
                                  data<T>(w13_bias),
                                  data<T>(w2_bias),
                                  num_local_experts,
                                  hidden_size,
                                  intermediate_size,
                                  top_k,
                                  interleave_size ? interleave_size : intermediate_size,
                                  up_first,
                                  get_activation(activation)};
    for (int64_t first = 0; first < num_tokens; first += kMaxChunkTokens) {
      moe.run(data<T>(out) + first * hidden_size, data<T>(x) + first * hidden_size,
              data<float>(topk_weights) + first * top_k, local.data() + first * top_k,
              std::min(kMaxChunkTokens, num_tokens - first));
    }
  });
}
WEFT_EXPORT(quantized_experts)

Tensor quantized_experts_op(const Tensor& x, const Tensor& topk_weights, const Tensor& topk_ids,
                            const Tensor& w13, const MaybeTensor& w13_scale,
                            const MaybeTensor& w13_bias, const Tensor& w2,
                            const MaybeTensor& w2_scale, const MaybeTensor& w2_bias,
                            int64_t block_n, int64_t block_k, std::string_view activation,
                            const MaybeTensor& expert_map, int64_t interleave_size, bool up_first) {
  Tensor out = allocate(x.sizes(), x.scalar_type());
  quantized_experts(out, x, topk_weights, topk_ids, w13, w13_scale, w13_bias, w2, w2_scale, w2_bias,
                    block_n, block_k, activation, expert_map, interleave_size, up_first);
  return out;
}
WEFT_EXPORT(quantized_experts_op)

void experts(const Tensor& out, const Tensor& x, const Tensor& topk_weights, const Tensor& topk_ids,
             const Tensor& w13, const Tensor& w2, std::string_view activation,
             const MaybeTensor& expert_map, int64_t interleave_size, bool up_first) {
  require(activation != "swigluoai");
  quantized_experts(out, x, topk_weights, topk_ids, w13, {}, {}, w2, {}, {}, 1, 0, activation,
                    expert_map, interleave_size, up_first);
}
WEFT_EXPORT(experts)

std::vector<Tensor> experts_op(const Tensor& x, const Tensor& topk_weights, const Tensor& topk_ids,
                               const Tensor& w13, const Tensor& w2, std::string_view activation,
                               const MaybeTensor& expert_map, int64_t interleave_size,
                               bool up_first, const MaybeTensor& residual, const MaybeTensor& gamma,
                               double) {
  require(!residual && !gamma);
  Tensor out = allocate(x.sizes(), x.scalar_type());
  experts(out, x, topk_weights, topk_ids, w13, w2, activation, expert_map, interleave_size,
          up_first);
  return {out};
}
WEFT_EXPORT(experts_op)

}  // namespace weft::moe
