// Activations to and from int8 with a scale for each group; see vllm_weft/ops/int8_groups.py.
// Threads split the tokens.
#include "simd.h"
#include "support.h"
#include "threads.h"

namespace weft::int8_groups {

constexpr int64_t kGroupSize = 64;
constexpr float kInt8Max = 127, kMinScale = 0x1p-100f;

// `group` has kGroupSize elements, of which those past `size` are zero.
inline BFloat16 quantize_group(int8_t* values, float* group, int64_t size) {
  Vec maxima(0);
  for (int64_t i = 0; i < kGroupSize; i += kLanes) {
    const Vec x = load(group + i);
    maxima = at::vec::clamp_min(maxima, Vec::blendv(Vec(kInfinity), x.abs(), x == x));
  }
  const BFloat16 scale = std::max(reduce_max(maxima) * (1 / kInt8Max), kMinScale);
  for (int64_t i = 0; i < kGroupSize; i += kLanes) {
    const Vec x = (load(group + i) / Vec(scale) + Vec(0.5f)).floor();
    store(group + i, at::vec::clamp(Vec::blendv(Vec(0), x, x == x), Vec(-kInt8Max), Vec(kInt8Max)));
  }
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) values[i] = int8_t(int32_t(group[i]));
  return scale;
}

inline void add_group(float* group, const int8_t* values, float scale, int64_t size) {
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) group[i] += values[i] * scale;
}

void convert_int8_groups(const Tensor& out, const MaybeTensor& out_scales, const Tensor& x,
                         const MaybeTensor& scales) {
  require(x.dim() == 3 && x.numel() && (scales || (out_scales && x.size(1) == 1)));
  const int64_t num_tokens = x.size(0), num_terms = x.size(1), hidden_size = x.size(2),
                num_groups = ceil_div(hidden_size, kGroupSize);
  const auto dtype = !scales ? x.scalar_type() : !out_scales ? out.scalar_type() : at::kFloat;
  require(x, scales ? at::kChar : dtype, x.sizes());
  require_contiguous(out, out_scales ? at::kChar : dtype, {num_tokens, hidden_size});
  if (scales) require(*scales, at::kBFloat16, {num_tokens, num_terms, num_groups});
  if (out_scales) require_contiguous(*out_scales, at::kBFloat16, {num_tokens, num_groups});

  dispatch_dtype(dtype, [&]<typename T>() {
    const Rows<T> activations(x), outputs(out);
    const Rows<int8_t> terms(x), output_values(out);
    const Rows<BFloat16> term_scales(scales), output_scales(out_scales);
    parallel_for(num_tokens, num_terms * hidden_size, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        for (int64_t index = 0; index < num_groups; ++index) {
          const int64_t first = index * kGroupSize,
                        size = std::min(kGroupSize, hidden_size - first);
          alignas(kCacheLine) float group[kGroupSize] = {};
          if (scales) {
            for (int64_t term = 0; term < num_terms; ++term)
              add_group(group, terms(token, term) + first, term_scales(token, term)[index], size);
          } else {
            convert(group, activations(token) + first, size);
          }
          if (out_scales) {
            output_scales(token)[index] = quantize_group(output_values(token) + first, group, size);
          } else {
            convert(outputs(token) + first, group, size);
          }
        }
      }
    });
  });
}
WEFT_EXPORT(convert_int8_groups)

inline std::tuple<Tensor, Tensor> quantize_terms(const Tensor& x, const MaybeTensor& scales) {
  require(x.dim() == 3);
  Tensor out = allocate({x.size(0), x.size(2)}, at::kChar),
         out_scales = allocate({x.size(0), ceil_div(x.size(2), kGroupSize)}, at::kBFloat16);
  convert_int8_groups(out, out_scales, x, scales);
  return {out, out_scales};
}

std::tuple<Tensor, Tensor> quantize_int8_op(const Tensor& x) {
  require(x.dim() == 2);
  return quantize_terms(x.unsqueeze(1), {});
}
WEFT_EXPORT(quantize_int8_op)

Tensor sum_int8_op(const Tensor& values, const Tensor& scales, at::ScalarType dtype) {
  require(values.dim() == 3);
  Tensor out = allocate({values.size(0), values.size(2)}, dtype);
  convert_int8_groups(out, {}, values, scales);
  return out;
}
WEFT_EXPORT(sum_int8_op)

std::tuple<Tensor, Tensor> requantize_int8_sum_op(const Tensor& values, const Tensor& scales) {
  return quantize_terms(values, scales);
}
WEFT_EXPORT(requantize_int8_sum_op)

}  // namespace weft::int8_groups
