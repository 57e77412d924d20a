// QK-norm, rotary and the KV write in one pass over each token. Threads split the tokens.
#include "norm.h"
#include "rotary.h"

namespace weft::prologue {

using Fp8 = c10::Float8_e4m3fn;

template <typename T>
void quantize(Fp8* dst, const T* src, int64_t head_size, const Tensor& scales, int64_t head) {
  const float scale = data<float>(scales)[scales.numel() > 1 ? head : 0];
  const float limit = std::numeric_limits<Fp8>::max();
  for (int64_t i = 0; i < head_size; ++i) dst[i] = std::clamp(float(src[i]) / scale, -limit, limit);
}

void attention_prologue(const Tensor& query_out, const MaybeTensor& key_out, const Tensor& query,
                        const Tensor& key, const Tensor& value, const MaybeTensor& query_gamma,
                        const MaybeTensor& key_gamma, double gamma_offset, double epsilon,
                        const Tensor& positions, const Tensor& cos_sin_cache, bool is_neox,
                        at::IntArrayRef sections, bool interleaved, const Tensor& kv_cache,
                        const Tensor& slot_mapping, const MaybeTensor& key_scale,
                        const MaybeTensor& value_scale) {
  require(query.dim() == 3 && kv_cache.dim() == 4 && kv_cache.size(2) > 0);
  const int64_t num_tokens = query.size(0), num_heads = query.size(1), head_size = query.size(2);
  const int64_t num_kv_heads = kv_cache.size(1), num_mapped_tokens = slot_mapping.numel();
  const auto dtype = query.scalar_type();
  const bool is_fp8 = kv_cache.scalar_type() == at::kFloat8_e4m3fn;
  for (const Tensor* x : {&query, &query_out}) require(*x, dtype, query.sizes());
  for (const Tensor* x : {&key, &value, key_out ? &*key_out : &key}) {
    require(*x, dtype, {num_tokens, num_kv_heads, head_size});
  }
  require(kv_cache, is_fp8 ? at::kFloat8_e4m3fn : dtype,
          {kv_cache.size(0), num_kv_heads, kv_cache.size(2), 2 * head_size});
  require(slot_mapping, at::kLong, {std::min(num_mapped_tokens, num_tokens)});
  for (const MaybeTensor& scale : {key_scale, value_scale}) {
    require(bool(scale) == is_fp8);
    if (!scale) continue;
    require_contiguous(*scale, at::kFloat, scale->sizes());
    require(scale->numel() == 1 || scale->numel() == num_kv_heads);
  }
  thread_local Scratch query_floats, key_floats, norm_scratch, key_scratch;
  const auto make_fp32_norm = [&](const MaybeTensor& gamma, Scratch& scratch) {
    return Norm{head_size, float(epsilon),
                convert_to_floats(gamma, head_size, scratch, gamma_offset), nullptr, at::kFloat};
  };
  const Norm query_norm = make_fp32_norm(query_gamma, query_floats),
             key_norm = make_fp32_norm(key_gamma, key_floats);
  const Rotary rotary(positions, cos_sin_cache, num_tokens, head_size, is_neox, sections,
                      interleaved);
  const int64_t* slots = data<int64_t>(slot_mapping);

  dispatch_dtype(dtype, [&]<typename T>() {
    const Rows<T> queries_out(query_out), keys_out(key_out), queries(query), keys(key),
        values(value);
    const PagedCache<T> cache(kv_cache);
    const PagedCache<Fp8> fp8_cache(kv_cache);
    parallel_for(
        num_tokens, (num_heads + 2 * num_kv_heads) * head_size, [&](int64_t begin, int64_t end) {
          float* row_buffer = norm_scratch.reserve(head_size);
          T* key_buffer = key_scratch.reserve<T>(head_size);
          for (int64_t token = begin; token < end; ++token) {
            const float* cos_sin = rotary.load_cos_sin(token);
            const auto norm_and_rotate = [&](T* out, const T* in, const Norm& norm) {
              if (!norm.gamma) return rotary.apply(out, in, cos_sin);
              norm(row_buffer, row_buffer, [=](int64_t i, int64_t n) { return load(in + i, n); });
              rotary.apply(out, row_buffer, cos_sin);
            };
            for (int64_t head = 0; head < num_heads; ++head) {
              norm_and_rotate(queries_out(token, head), queries(token, head), query_norm);
            }
            const int64_t slot = token < num_mapped_tokens ? slots[token] : -1;
            for (int64_t head = 0; head < num_kv_heads; ++head) {
              T* rotated_key = key_out ? keys_out(token, head) : key_buffer;
              norm_and_rotate(rotated_key, keys(token, head), key_norm);
              if (slot < 0) continue;
              if (is_fp8) {
                Fp8* entry = fp8_cache.slot(slot, head);
                quantize(entry, rotated_key, head_size, *key_scale, head);
                quantize(entry + head_size, values(token, head), head_size, *value_scale, head);
              } else {
                T* entry = cache.slot(slot, head);
                std::memcpy(entry, rotated_key, head_size * sizeof(T));
                std::memcpy(entry + head_size, values(token, head), head_size * sizeof(T));
              }
            }
          }
        });
  });
}
WEFT_EXPORT(attention_prologue)

}  // namespace weft::prologue
