// A linear layer for each head. Threads split the heads, and the tokens too when there are many.
#include "matmul.h"

namespace weft::gemm {

// A task's tokens. They share each weight block's conversion, and their panels stay in cache.
constexpr int64_t kTokensPerTask = 128;

void batched_linear(const Tensor& out, const Tensor& x, const Tensor& weight) {
  require(x.dim() == 3 && weight.dim() == 3 && weight.numel());
  const int64_t num_tokens = x.size(0), num_heads = weight.size(0), out_features = weight.size(1),
                in_features = weight.size(2);
  const auto dtype = x.scalar_type();
  require(x, dtype, {num_tokens, num_heads, in_features});
  require(out, dtype, {num_tokens, num_heads, out_features});
  require(weight, dtype, weight.sizes());
  require(weight.stride(1) == in_features);

  dispatch_dtype(dtype, [&]<typename T>() {
    const Rows<T> inputs(x), outputs(out), weights(weight);
    const auto run_task = [&](int64_t head, int64_t first_token, int64_t count) {
      thread_local Scratch packed, converted;
      std::vector<Panel<T>> panels;
      add_panels(panels, count, in_features);
      const int64_t panel_words = kPanelRows * get_padded_words<T>(in_features);
      float* words = packed.reserve(panels.size() * panel_words);
      for (size_t p = 0; p < panels.size(); ++p) {
        panels[p].words = words + p * panel_words;
        panels[p].pack([&](int64_t m) { return inputs(first_token + p * kPanelRows + m, head); });
      }
      const WeightMatrix matrix(weights(head), out_features, in_features);
      alignas(kCacheLine) float sums[kPanelRows * kBlockRows];
      for (int64_t first = 0; first < out_features; first += kBlockRows) {
        const int64_t size = std::min(kBlockRows, out_features - first);
        WeightBlock<T> block(matrix, 0, first, size, converted);
        int64_t token = first_token;
        for (const Panel<T>& panel : panels) {
          block.multiply(sums, panel);
          for (int64_t m = 0; m < panel.num_rows; ++m)
            convert(outputs(token++, head) + first, sums + m * kBlockRows, size);
        }
      }
    };
    const int64_t tasks_per_head = ceil_div(num_tokens, kTokensPerTask);
    const int64_t cost = std::min(num_tokens, kTokensPerTask) * out_features * in_features;
    parallel_for(num_heads * tasks_per_head, cost, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t first_token = task % tasks_per_head * kTokensPerTask;
        run_task(task / tasks_per_head, first_token,
                 std::min(kTokensPerTask, num_tokens - first_token));
      }
    });
  });
}
WEFT_EXPORT(batched_linear)

}  // namespace weft::gemm
