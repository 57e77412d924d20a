// A linear layer. Threads split the outputs, and the rows too when there are many.
#include "matmul.h"

namespace weft::gemm {

// Rows are packed in groups of about this size, so that a group stays in cache.
constexpr int64_t kGroupBytes = 512 << 10;

// `x` is [..., in_features]; it is contiguous unless it has two dimensions.
void quantized_linear(const Tensor& out, const Tensor& x, const Tensor& weight,
                      const MaybeTensor& scale, const MaybeTensor& bias, int64_t block_n,
                      int64_t block_k) {
  require(weight.dim() == 2 && x.dim());
  const int64_t out_features = weight.size(0), in_features = x.size(-1);
  const auto dtype = x.scalar_type();
  const WeightMatrix weights(weight, {out_features, in_features}, dtype, scale, block_n, block_k);
  const int64_t num_tokens = x.numel() / in_features;
  require(x.is_contiguous() || (x.dim() == 2 && x.stride(1) == 1));
  require_contiguous(out, dtype, out.sizes());
  require(out.numel() == num_tokens * out_features);
  if (bias) require(*bias, dtype, {out_features});

  dispatch_operand(dtype, weights, [&]<typename T, typename Operand>() {
    const T *xs = data<T>(x), *biases = data<T>(bias);
    T* outs = data<T>(out);
    const int64_t x_stride = x.dim() == 2 ? x.stride(0) : in_features;
    thread_local Scratch packed, converted;
    std::vector<Panel<Operand>> panels;
    add_panels(panels, num_tokens, in_features);
    pack_panels<T>(panels, packed, [=](int64_t row) { return xs + row * x_stride; });

    const int64_t num_panels = panels.size(),
                  panel_bytes = kPanelRows * get_padded_words<Operand>(in_features) * 4;
    const int64_t num_groups =
        ceil_div(num_panels, std::max<int64_t>(kGroupBytes / panel_bytes, 4));
    const auto run_block = [&](int64_t group, int64_t first, int64_t size) {
      WeightBlock<Operand> block(weights, 0, first, size, converted);
      alignas(kCacheLine) float sums[kPanelRows * kBlockRows];
      for (int64_t p = group * num_panels / num_groups; p < (group + 1) * num_panels / num_groups;
           ++p) {
        block.multiply(sums, panels[p], biases);
        for (int64_t m = 0; m < panels[p].num_rows; ++m)
          convert(outs + (p * kPanelRows + m) * out_features + first, sums + m * kBlockRows, size);
      }
    };
    parallel_for_blocks(num_groups, out_features, in_features * num_tokens, run_block);
  });
}
WEFT_EXPORT(quantized_linear)

void linear(const Tensor& out, const Tensor& x, const Tensor& weight, const MaybeTensor& bias) {
  quantized_linear(out, x, weight, {}, bias, 1, 0);
}
WEFT_EXPORT(linear)

Tensor quantized_linear_op(const Tensor& x, const Tensor& weight, const MaybeTensor& scale,
                           const MaybeTensor& bias, int64_t block_n, int64_t block_k) {
  require(x.dim() && weight.dim());
  at::DimVector shape(x.sizes());
  shape.back() = weight.size(0);
  Tensor out = allocate(shape, x.scalar_type());
  quantized_linear(out, x, weight, scale, bias, block_n, block_k);
  return out;
}
WEFT_EXPORT(quantized_linear_op)

Tensor linear_op(const Tensor& x, const Tensor& weight, const MaybeTensor& bias) {
  return quantized_linear_op(x, weight, {}, bias, 1, 0);
}
WEFT_EXPORT(linear_op)

}  // namespace weft::gemm
