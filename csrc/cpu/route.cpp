// Chooses each token's experts. Threads split the tokens.
#include <cmath>

#include "support.h"

namespace weft::router {

// The indices of the `k` best scores, best first; a tie goes to the lower index.
void select_top_k(int32_t* indices, int64_t k, const float* scores, int64_t num_scores) {
  for (int64_t index = 0; index < num_scores; ++index) {
    int64_t position = std::min(index, k);
    for (; position && scores[index] > scores[indices[position - 1]]; --position) {
      if (position < k) indices[position] = indices[position - 1];
    }
    if (position < k) indices[position] = index;
  }
}

// Converts logits, padded to whole vectors, to scores. NaN becomes zero.
void compute_scores(float* scores, int64_t num_experts, bool softmax) {
  const float row_max = softmax ? *std::max_element(scores, scores + num_experts) : 0;
  Vec totals(0);
  for_each_vector(num_experts, [&](int64_t i, int64_t count) {
    const Vec x = load(scores + i);
    const Vec score = softmax ? (x - Vec(row_max)).exp() : (Vec(1) + x.neg().exp()).reciprocal();
    store(scores + i, score);
    totals = totals + Vec::set(Vec(0), score, count);
  });
  const Vec total(softmax ? reduce_sum(totals) : 1);
  for (int64_t i = 0; i < num_experts; i += kLanes) {
    const Vec x = load(scores + i) / total;
    store(scores + i, x & (x == x));
  }
}

// Sets the scores outside the top `topk_group` groups to -inf. A group's score is the sum of its
// highest `scores_per_group`.
void mask_groups(float* scores, int64_t num_experts, int64_t num_expert_group, int64_t topk_group,
                 int64_t scores_per_group) {
  c10::SmallVector<float, 32> group_scores(num_expert_group);
  c10::SmallVector<int32_t, 32> order(num_expert_group);
  for (int64_t group = 0; group < num_expert_group; ++group) {
    const float* members = scores + group * num_experts / num_expert_group;
    select_top_k(order.data(), scores_per_group, members, num_experts / num_expert_group);
    group_scores[group] = members[order[0]] + (scores_per_group > 1 ? members[order[1]] : 0);
  }
  select_top_k(order.data(), num_expert_group, group_scores.data(), num_expert_group);
  for (int64_t n = topk_group; n < num_expert_group; ++n) {
    std::fill_n(scores + order[n] * num_experts / num_expert_group, num_experts / num_expert_group,
                -kInfinity);
  }
}

void route(const Tensor& topk_weights, const Tensor& topk_ids, const Tensor& logits, int64_t top_k,
           std::string_view scoring_func, bool renormalize, const MaybeTensor& bias,
           int64_t num_expert_group, int64_t topk_group, double routed_scaling_factor,
           const MaybeTensor& is_padding) {
  require(logits.dim() == 2 && logits.stride(1) == 1 &&
          (scoring_func == "softmax" || scoring_func == "sigmoid"));
  const int64_t num_tokens = logits.size(0), num_experts = logits.size(1);
  require(0 < topk_group && topk_group <= num_expert_group && num_experts % num_expert_group == 0 &&
          (num_expert_group == 1 || num_expert_group < num_experts));
  require(0 < top_k && top_k <= num_experts / num_expert_group * topk_group);
  require_contiguous(topk_weights, at::kFloat, {num_tokens, top_k});
  require_contiguous(topk_ids, at::kInt, {num_tokens, top_k});
  if (is_padding) require(*is_padding, at::kBool, {num_tokens});
  thread_local Scratch bias_floats, scores_scratch, biased_scratch;
  const float* biases = convert_to_floats(bias, num_experts, bias_floats);

  dispatch_dtype(logits.scalar_type(), [&]<typename T>() {
    const Rows<T> rows(logits);
    parallel_for(num_tokens, 32 * num_experts, [&](int64_t begin, int64_t end) {
      float *scores = scores_scratch.reserve(num_experts),
            *biased_scores = biased_scratch.reserve(num_experts);
      for (int64_t token = begin; token < end; ++token) {
        convert(scores, rows(token), num_experts);
        compute_scores(scores, num_experts, scoring_func == "softmax");
        for (int64_t i = 0; i < num_experts; ++i)
          biased_scores[i] = scores[i] + (biases ? biases[i] : 0);
        if (topk_group < num_expert_group)
          mask_groups(biased_scores, num_experts, num_expert_group, topk_group, biases ? 2 : 1);
        int32_t* indices = data<int32_t>(topk_ids) + token * top_k;
        float* weights = data<float>(topk_weights) + token * top_k;
        select_top_k(indices, top_k, biased_scores, num_experts);
        float total = 0;
        for (int64_t n = 0; renormalize && n < top_k; ++n) total += scores[indices[n]];
        const bool padding = is_padding && data<bool>(is_padding)[token];
        for (int64_t n = 0; n < top_k; ++n) {
          weights[n] =
              padding ? 0
                      : scores[indices[n]] / (total > 0 ? total : 1) * float(routed_scaling_factor);
          if (padding) indices[n] = -1;
        }
      }
    });
  });
}
WEFT_EXPORT(route)

std::tuple<Tensor, Tensor> route_op(const Tensor& logits, int64_t top_k,
                                    std::string_view scoring_func, bool renormalize,
                                    const MaybeTensor& bias, int64_t num_expert_group,
                                    int64_t topk_group, double routed_scaling_factor,
                                    const MaybeTensor& is_padding) {
  require(logits.dim() == 2 && 0 < top_k && top_k <= logits.size(1));
  Tensor topk_weights = allocate({logits.size(0), top_k}, at::kFloat);
  Tensor topk_ids = allocate({logits.size(0), top_k}, at::kInt);
  route(topk_weights, topk_ids, logits, top_k, scoring_func, renormalize, bias, num_expert_group,
        topk_group, routed_scaling_factor, is_padding);
  return {topk_weights, topk_ids};
}
WEFT_EXPORT(route_op)

}  // namespace weft::router
