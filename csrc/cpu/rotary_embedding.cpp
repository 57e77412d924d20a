// Rotary embedding of queries and keys. Threads split the tokens.
#include "rotary.h"

namespace weft::rotary {

// Queries and keys are [num_tokens, num_heads, head_size], or have the last two flattened.
void rotate_heads(const Tensor& query_out, const MaybeTensor& key_out, const Tensor& query,
                  const MaybeTensor& key, int64_t head_size, const Tensor& positions,
                  const Tensor& cache, bool is_neox, at::IntArrayRef sections, bool interleaved) {
  require(query.dim() && query.numel() && head_size > 0 && bool(key) == bool(key_out));
  const int64_t num_tokens = query.size(0);
  const auto count_heads = [&](const Tensor& out, const Tensor& x) {
    require(x.dim() == 3 ? x.size(2) == head_size : x.dim() == 2 && x.size(1) % head_size == 0);
    require(x.size(0) == num_tokens);
    for (const Tensor* tensor : {&out, &x}) require(*tensor, query.scalar_type(), x.sizes());
    return x.numel() / (num_tokens * head_size);
  };
  const int64_t num_heads[] = {count_heads(query_out, query),
                               key ? count_heads(*key_out, *key) : 0};
  const Rotary rotary(positions, cache, num_tokens, head_size, is_neox, sections, interleaved);

  dispatch_dtype(query.scalar_type(), [&]<typename T>() {
    const auto view_as_heads = [&](const MaybeTensor& x) {
      Rows<T> rows(x);
      if (x && x->dim() == 2) rows.head_stride = head_size;
      return rows;
    };
    const Rows<T> outs[] = {view_as_heads(query_out), view_as_heads(key_out)};
    const Rows<T> ins[] = {view_as_heads(query), view_as_heads(key)};
    parallel_for(num_tokens, (num_heads[0] + num_heads[1]) * head_size,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t token = begin; token < end; ++token) {
                     const float* cos_sin = rotary.load_cos_sin(token);
                     for (int index : {0, 1}) {
                       for (int64_t head = 0; head < num_heads[index]; ++head) {
                         rotary.apply(outs[index](token, head), ins[index](token, head), cos_sin);
                       }
                     }
                   }
                 });
  });
}

void rotate(const Tensor& query_out, const MaybeTensor& key_out, const Tensor& query,
            const MaybeTensor& key, const Tensor& positions, const Tensor& cache, bool is_neox,
            at::IntArrayRef sections, bool interleaved) {
  rotate_heads(query_out, key_out, query, key, query.size(-1), positions, cache, is_neox, sections,
               interleaved);
}
WEFT_EXPORT(rotate)

void mrope_op(const Tensor& positions, const Tensor& query, const MaybeTensor& key,
              int64_t head_size, const Tensor& cache, bool is_neox, at::IntArrayRef sections,
              bool interleaved) {
  rotate_heads(query, key, query, key, head_size, positions, cache, is_neox, sections, interleaved);
}
WEFT_EXPORT(mrope_op)

void rotary_embedding_op(const Tensor& positions, const Tensor& query, const MaybeTensor& key,
                         int64_t head_size, const Tensor& cache, bool is_neox) {
  mrope_op(positions, query, key, head_size, cache, is_neox, {}, false);
}
WEFT_EXPORT(rotary_embedding_op)

std::vector<Tensor> rotated_op(const Tensor& positions, const Tensor& query, const MaybeTensor& key,
                               int64_t head_size, const Tensor& cache, bool is_neox,
                               at::OptionalIntArrayRef sections, bool interleaved) {
  std::vector<Tensor> outputs = {allocate(query.sizes(), query.scalar_type())};
  if (key) outputs.push_back(allocate(key->sizes(), key->scalar_type()));
  rotate_heads(outputs[0], key ? MaybeTensor(outputs[1]) : std::nullopt, query, key, head_size,
               positions, cache, is_neox, sections ? *sections : at::IntArrayRef(), interleaved);
  return outputs;
}
WEFT_EXPORT(rotated_op)

}  // namespace weft::rotary
