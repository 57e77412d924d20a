// The descriptor of a weight matrix, and the load that decodes quantized elements. See
// vllm_weft/ops/weight_format.py for the formats.
#pragma once

#include <array>
#include <bit>

#include "support.h"

namespace weft {

// Quantized elements are decoded this many at a time.
constexpr int64_t kDecodeWidth = 16, kDecodeVectors = kDecodeWidth / kLanes;

struct Fp8 {
  using Scale = float;
  static constexpr int kBits = 8, kExponentBits = 4;
  static float decode_scale(Scale scale) { return scale; }
};

struct Mxfp4 {
  using Scale = uint8_t;
  static constexpr int kBits = 4, kExponentBits = 2;
  // A table lookup leaves the vector units free. 2 ^ -127 is flushed to zero.
  static constexpr auto kScales = [] {
    std::array<float, 256> scales;
    for (uint32_t i = 0; i < scales.size(); ++i) scales[i] = std::bit_cast<float>(i << 23);
    return scales;
  }();
  static float decode_scale(Scale exponent) { return kScales[exponent]; }
};

// 2 ^ (fp16's exponent bias - the format's).
template <typename Format>
constexpr float kDecodeFactor = 1 << (16 - (1 << (Format::kExponentBits - 1)));

// Elements [first, first + kDecodeWidth) of a row, unscaled and divided by kDecodeFactor.
//
// An element's sign, exponent and mantissa bits are placed in the same fields of an fp16. That is
// exact for subnormals too, and it makes no fp32 subnormal, which would be slow on Intel's cores.
template <typename Format>
WEFT_INLINE void load_quantized(Vec* values, const uint8_t* row, int64_t first) {
  constexpr int kBits = Format::kBits, kShift = 5 - Format::kExponentBits;
  constexpr int16_t kMask = 0x8000 | ((1 << (kBits - 1)) - 1) << (16 - kBits - kShift);
  const uint8_t* src = row + uint64_t(first) / (8 / kBits);
  alignas(32) uint16_t halves[kDecodeWidth];
#ifdef __AVX2__
  __m256i bits;
  if constexpr (kBits == 8) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(src));
    bits = _mm256_slli_epi16(_mm256_cvtepi8_epi16(bytes), 8 - kShift);
  } else {
    // Each lane takes the 16-bit word that holds its element, and shifts that element to the top.
    constexpr int64_t kWord0 = 0x0100010001000100, kNextWord = 0x0202020202020202;
    const __m256i words =
        _mm256_shuffle_epi8(_mm256_set1_epi64x(*reinterpret_cast<const int64_t*>(src)),
                            _mm256_setr_epi64x(kWord0, kWord0 + kNextWord, kWord0 + 2 * kNextWord,
                                               kWord0 + 3 * kNextWord));
    bits = _mm256_mullo_epi16(words, _mm256_set1_epi64x(0x0001001001001000));
    bits = _mm256_srai_epi16(bits, kShift);
  }
  _mm256_store_si256(reinterpret_cast<__m256i*>(halves), bits & _mm256_set1_epi16(kMask));
  // Converting from memory is faster than extracting the upper half of a register.
  if constexpr (kDecodeVectors > 1) asm("" : "+m"(halves));
#else
  for (int i = 0; i < kDecodeWidth; ++i) {
    const int element = src[i * kBits / 8] >> (i * kBits % 8);
    halves[i] = int16_t(element << (16 - kBits)) >> kShift & kMask;
  }
#endif
  WEFT_UNROLL for (int v = 0; v < kDecodeVectors; ++v)
    values[v] = weft::load(reinterpret_cast<const c10::Half*>(halves) + v * kLanes);
}

// A [num_rows, in_features] matrix, or one for each expert.
struct WeightMatrix {
  at::ScalarType dtype;
  const uint8_t* bytes;
  int64_t num_rows, in_features, row_bytes;
  // One scale serves 2 ^ log2_block_n rows by block_k columns. Null if unquantized.
  const void* scales = nullptr;
  int64_t log2_block_n = 0, block_k = 0, scales_per_row = 0, scales_per_expert = 0;

  // Contiguous, unquantized rows.
  template <typename T>
  WeightMatrix(const T* rows, int64_t num_rows, int64_t in_features)
      : dtype(c10::CppTypeToScalarType<T>::value),
        bytes(reinterpret_cast<const uint8_t*>(rows)),
        num_rows(num_rows),
        in_features(in_features),
        row_bytes(in_features * sizeof(T)) {}

  // `shape` is the unpacked one. Without scales, `weight` must be of `unquantized_dtype`.
  // `block_columns` is 0 for whole rows.
  WeightMatrix(const Tensor& weight, at::IntArrayRef shape, at::ScalarType unquantized_dtype,
               const MaybeTensor& scale = {}, int64_t block_n = 1, int64_t block_columns = 0)
      : dtype(weight.scalar_type()), num_rows(shape.end()[-2]), in_features(shape.back()) {
    at::DimVector sizes(shape);
    sizes.back() /= get_pack_factor(weight);
    require_contiguous(weight, dtype, sizes);
    require(weight.numel() && block_n > 0 && block_columns >= 0);
    bytes = data<uint8_t>(weight), row_bytes = sizes.back() * weight.element_size();
    if (!scale) {
      require(dtype == unquantized_dtype);
      return;
    }
    require(dtype == at::kFloat8_e4m3fn || dtype == at::kByte);
    block_k = block_columns ? std::min(block_columns, in_features) : in_features;
    require(std::has_single_bit(uint64_t(block_n)));
    require(in_features % kDecodeWidth == 0 && block_columns % kDecodeWidth == 0);
    log2_block_n = std::countr_zero(uint64_t(block_n));
    sizes.end()[-2] = ceil_div(num_rows, block_n);
    sizes.back() = scales_per_row = ceil_div(in_features, block_k);
    require_contiguous(*scale, dtype == at::kByte ? at::kByte : at::kFloat, sizes);
    scales = scale->data_ptr(), scales_per_expert = sizes.end()[-2] * scales_per_row;
  }

  static int64_t get_pack_factor(const Tensor& weight) {
    return weight.scalar_type() == at::kByte ? 2 : 1;
  }

  const uint8_t* get_row(int64_t expert, int64_t row) const {
    return bytes + (expert * num_rows + row) * row_bytes;
  }

  template <typename Format>
  const typename Format::Scale* get_scales(int64_t expert, int64_t row) const {
    return static_cast<const typename Format::Scale*>(scales) + expert * scales_per_expert +
           (row >> log2_block_n) * scales_per_row;
  }

  // Calls body.operator()<Format>(), for a quantized matrix.
  template <typename Body>
  void dispatch_format(Body&& body) const {
    dtype == at::kByte ? body.template operator()<Mxfp4>() : body.template operator()<Fp8>();
  }
};

// Calls body.operator()<T, Operand>(). T is the activations' type, and Operand the type whose words
// are multiplied: quantized weights decode to fp32.
template <typename Body>
inline void dispatch_operand(at::ScalarType dtype, const WeightMatrix& weights, Body&& body) {
  dispatch_dtype(dtype, [&]<typename T>() {
    weights.scales ? body.template operator()<T, float>() : body.template operator()<T, T>();
  });
}

}  // namespace weft
