// Top-k and top-p masks without a sort, and seeded Gumbel-max sampling. Threads split the rows.
#include <cmath>
#include <queue>

#include "support.h"

namespace weft::sampling {

struct RowSummary {
  float max_score;  // of the logits that are not NaN
  bool has_nan;
};

// A row in fp32, padded with -inf to whole vectors; NaN becomes -inf too.
template <typename T>
RowSummary read_row(float* scores, const T* logits, int64_t vocab_size) {
  Vec max_score(-kInfinity), nan_flags(0);
  for_each_vector(vocab_size, [&](int64_t i, int64_t count) {
    const Vec x = Vec::set(Vec(-kInfinity), load(logits + i, count), count);
    const Vec is_number = x == x, masked = Vec::blendv(Vec(-kInfinity), x, is_number);
    store(scores + i, masked);
    max_score = at::vec::clamp_min(masked, max_score);
    nan_flags = Vec::blendv(Vec(1), nan_flags, is_number);
  });
  return {reduce_max(max_score), reduce_max(nan_flags) > 0};
}

constexpr auto is_nan = [](float x) { return std::isnan(x); };

// Calls visit(token) in order for scores of at least `threshold`, which `visit` may raise.
template <typename Visit>
void for_each_at_least(const float* scores, int64_t vocab_size, const float& threshold,
                       Visit visit) {
  for (int64_t first = 0; first < vocab_size; first += kLanes) {
    if (reduce_max(load(scores + first)) < threshold) continue;
    for (int64_t token = first; token < std::min(first + kLanes, vocab_size); ++token) {
      if (scores[token] >= threshold) visit(token);
    }
  }
}

float find_kth_largest(const float* scores, int64_t vocab_size, size_t k) {
  std::priority_queue<float, std::vector<float>, std::greater<>> largest;
  float threshold = -kInfinity;
  for_each_at_least(scores, vocab_size, threshold, [&](int64_t token) {
    largest.push(scores[token]);
    if (largest.size() > k) largest.pop();
    if (largest.size() == k) threshold = largest.top();
  });
  return threshold;
}

struct Candidate {
  float score, weight;
  int64_t token;

  bool operator<(const Candidate& other) const {  // the higher score comes first
    return score > other.score || (score == other.score && token < other.token);
  }
};

// The last token that top-p keeps among scores of at least `threshold`.
Candidate find_top_p_cutoff(const float* scores, int64_t vocab_size, float max_score,
                            float threshold, double p) {
  thread_local Scratch scratch;
  float* weights = scratch.reserve(vocab_size);
  double total = 0;
  for (int64_t i = 0; i < vocab_size; i += kLanes) {
    const Vec score = load(scores + i),
              part = (score - Vec(max_score)).exp() & (score >= Vec(threshold));
    store(weights + i, part);
    total += reduce_sum(part);
  }
  // The tokens below this threshold have a total probability below 1 - p.
  threshold = std::clamp<float>(max_score + std::log((1 - p) * total / vocab_size) - 1, threshold,
                                max_score);
  thread_local std::vector<Candidate> candidates;
  candidates.clear();
  for_each_at_least(scores, vocab_size, threshold,
                    [&](int64_t t) { candidates.push_back({scores[t], weights[t], t}); });
  auto begin = candidates.begin(), end = candidates.end();
  for (double remaining_mass = p * total; end - begin > 1;) {
    const auto middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end);
    double head_mass = 0;
    for (auto it = begin; it < middle; ++it) head_mass += it->weight;
    if (head_mass >= remaining_mass) {
      end = middle;
    } else {
      begin = middle;
      remaining_mass -= head_mass;
    }
  }
  return *begin;
}

// Calls body(row, its logits, its scores, their summary) for each row.
template <typename Body>
void for_each_row(const Tensor& logits, Body body) {
  const int64_t vocab_size = logits.size(1);
  dispatch_dtype(logits.scalar_type(), [&]<typename T>() {
    const Rows<T> rows(logits);
    parallel_for(logits.size(0), vocab_size, [&](int64_t begin, int64_t end) {
      thread_local Scratch scratch;
      float* scores = scratch.reserve(vocab_size);
      for (int64_t row = begin; row < end; ++row) {
        body(row, rows(row), scores, read_row(scores, rows(row), vocab_size));
      }
    });
  });
}

void require_logits(const Tensor& logits) {
  require(logits.dim() == 2 && logits.size(1) && logits.stride(1) == 1);
}

// As in PyTorch's sort, NaN ranks first. It also makes the softmax NaN, so top-p masks nothing.
template <typename T>
void mask_row_with_nans(T* logits, const float* scores, int64_t vocab_size, int64_t k) {
  const int64_t nan_count = std::count_if(logits, logits + vocab_size, is_nan);
  if (k <= nan_count || k >= vocab_size) return;
  const float cutoff = find_kth_largest(scores, vocab_size, k - nan_count);
  std::replace_if(logits, logits + vocab_size, [=](float x) { return x < cutoff; }, T(-kInfinity));
}

void keep_likeliest(const Tensor& logits, const MaybeTensor& top_k, const MaybeTensor& top_p) {
  require_logits(logits);
  const int64_t vocab_size = logits.size(1);
  if (top_k) require(*top_k, at::kInt, {logits.size(0)});
  if (top_p) require(*top_p, at::kFloat, {logits.size(0)});
  for_each_row(logits, [&](int64_t row, auto* out, float* scores, RowSummary summary) {
    const int64_t k = top_k ? std::max(data<int32_t>(top_k)[row], 1) : vocab_size;
    if (summary.has_nan) return mask_row_with_nans(out, scores, vocab_size, k);
    const float max_score = summary.max_score, p = top_p ? data<float>(top_p)[row] : 1;
    Candidate last{k < vocab_size ? find_kth_largest(scores, vocab_size, k) : -kInfinity, 0,
                   vocab_size};
    if (p < 1 && std::isfinite(max_score))
      last = find_top_p_cutoff(scores, vocab_size, max_score, last.score, p);
    for_each_vector(vocab_size, [&](int64_t i, int64_t count) {
      const Vec score = load(scores + i);
      const Vec tied = (score == Vec(last.score)) & (Vec::arange(0.f, 1.f) <= Vec(last.token - i));
      store(out + i, Vec::blendv(Vec(-kInfinity), score, (score > Vec(last.score)) | tied), count);
    });
  });
}
WEFT_EXPORT(keep_likeliest)

// MurmurHash3's finalizer.
constexpr uint32_t fmix32(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

// Adds Gumbel noise to the scores and returns the new maximum.
float add_gumbel_noise(float* scores, int64_t vocab_size, float max_score, int64_t seed,
                       int64_t position) {
  // The noise spans less than this, so a score that far below the maximum is never the argmax.
  constexpr float kMaxNoiseRange = 26;
  const uint32_t inner_key = fmix32(fmix32(seed) + position);
  const uint32_t outer_key = fmix32(fmix32((seed >> 32) + 0x9E3779B9) + inner_key);
  Vec new_max(-kInfinity);
  for (int64_t first = 0; first < vocab_size; first += kLanes) {
    Vec score = load(scores + first);
    if (reduce_max(score) < max_score - kMaxNoiseRange) continue;
    float bits[kLanes];
    _Pragma("omp simd") for (uint32_t lane = 0; lane < kLanes; ++lane) {
      bits[lane] = int32_t(fmix32(fmix32(uint32_t(first) + lane + inner_key) ^ outer_key) >> 1);
    }
    const Vec uniform =
        at::vec::clamp_max((load(bits) + Vec(.5f)) * Vec(0x1p-31f), Vec(1 - 0x1p-24f));
    score = score - uniform.neg().log1p().neg().log();
    store(scores + first, score);
    new_max = at::vec::clamp_min(score, new_max);
  }
  return reduce_max(new_max);
}

void gumbel_argmax(const Tensor& token_ids, const Tensor& logits, const Tensor& temperatures,
                   const Tensor& seeds, const Tensor& positions) {
  require_logits(logits);
  const int64_t vocab_size = logits.size(1);
  require(temperatures, at::kFloat, {logits.size(0)});
  for (const Tensor* x : {&token_ids, &seeds, &positions}) require(*x, at::kLong, {logits.size(0)});
  for_each_row(logits, [&](int64_t row, auto* values, float* scores, RowSummary summary) {
    if (summary.has_nan) {  // As in PyTorch's argmax, the first NaN is selected.
      data<int64_t>(token_ids)[row] = std::find_if(values, values + vocab_size, is_nan) - values;
      return;
    }
    float max_score = summary.max_score;
    if (data<float>(temperatures)[row] != 0) {
      max_score = add_gumbel_noise(scores, vocab_size, max_score, data<int64_t>(seeds)[row],
                                   data<int64_t>(positions)[row]);
    }
    int64_t argmax = vocab_size - 1;
    for_each_at_least(scores, vocab_size, max_score,
                      [&](int64_t token) { argmax = std::min(argmax, token); });
    data<int64_t>(token_ids)[row] = argmax;
  });
}
WEFT_EXPORT(gumbel_argmax)

Tensor gumbel_argmax_op(const Tensor& logits, const Tensor& temperatures, const Tensor& seeds,
                        const Tensor& positions) {
  require_logits(logits);
  Tensor token_ids = allocate({logits.size(0)}, at::kLong);
  gumbel_argmax(token_ids, logits, temperatures, seeds, positions);
  return token_ids;
}
WEFT_EXPORT(gumbel_argmax_op)

}  // namespace weft::sampling
