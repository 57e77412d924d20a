// The register tiles behind every matrix product: linear layers, experts and attention.
//
// One side is a "panel" of a few dozen activation rows, packed for each call. The other side,
// weights or cached keys, is read row by row in place, so that nothing large is repacked.
// Products run on 32-bit words: two bf16 where the CPU multiplies those in pairs, else one fp32.
#pragma once

#include "weight_format.h"

namespace weft {

#ifdef __AVX512BF16__
template <typename T>
constexpr bool kPaired = std::is_same_v<T, BFloat16>;
#else
template <typename T>
constexpr bool kPaired = false;
#endif

template <typename T>
constexpr int64_t kPerWord = kPaired<T> ? 2 : 1;

constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;
constexpr int64_t kPanelRows = kPanelVectors * kLanes;
// Up to this many rows, dot products are faster than a tile that gives each row one lane.
constexpr int64_t kMaxRowMajorRows = std::max<int64_t>(kLanes / 2, 3);
constexpr int kRowsPerTile = kRegisters == 32 ? 4 : 2;

template <bool Paired>
WEFT_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
#ifdef __AVX512BF16__
  if constexpr (Paired) return _mm512_dpbf16_ps(sum, (__m512bh)__m512(a), (__m512bh)__m512(b));
#endif
  return at::vec::fmadd(a, b, sum);
}

// `count` elements as one vector of words, padded with zeros.
template <typename T>
WEFT_INLINE Vec load_words(const T* src, int64_t count) {
#ifdef __AVX512BF16__
  if constexpr (kPaired<T>) {
    return _mm512_castsi512_ps(count == 2 * kLanes
                                   ? _mm512_loadu_si512(src)
                                   : _mm512_maskz_loadu_epi16((1u << count) - 1, src));
  }
#endif
  return load(src, count);
}

// Words of two bf16 each, rounded from `low` and `high`. Only for paired types.
WEFT_INLINE Vec pack_bf16_pairs(Vec low, [[maybe_unused]] Vec high) {
#ifdef __AVX512BF16__
  const __m512i lane = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  const __m512i order = _mm512_or_si512(_mm512_or_si512(lane, _mm512_slli_epi32(lane, 16)),
                                        _mm512_set1_epi32(kLanes << 16));
  low =
      _mm512_castsi512_ps(_mm512_permutexvar_epi16(order, (__m512i)_mm512_cvtne2ps_pbh(high, low)));
#endif
  return low;
}

// Words for a row of `in_features` elements, in whole vectors.
template <typename T>
constexpr int64_t get_padded_words(int64_t in_features) {
  return ceil_div(in_features, kLanes * kPerWord<T>) * kLanes;
}

template <typename T, bool Paired = kPaired<T>>
inline void to_words(float* words, const T* row, int64_t in_features) {
  constexpr int64_t kStep = Paired ? 2 * kLanes : kLanes;
  const auto step = [&](int64_t i, int64_t count) __attribute__((always_inline)) {
    store(words, Paired ? load_words(row + i, count) : load(row + i, count));
    words += kLanes;
  };
  int64_t i = 0;
  for (; i + kStep <= in_features; i += kStep) step(i, kStep);
  if (i < in_features) step(i, in_features - i);
}

// On AMD cores a non-temporal prefetch streams at full speed and leaves the caches to the
// interpreter's own data. On Intel's it skips the L2 cache, and with it much of the bandwidth.
#ifdef __x86_64__
inline const bool kUseNonTemporalPrefetch = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
#else
inline const bool kUseNonTemporalPrefetch = false;
#endif

// Requests memory ahead of its use, a few bytes for each step of the arithmetic.
struct Prefetcher {
  const char* next;
  int64_t stride;
  bool non_temporal = kUseNonTemporalPrefetch;

  WEFT_INLINE void request(int64_t offset, int num_lines) const {
    WEFT_UNROLL for (int line = 0; line < num_lines; ++line) {
      const char* address = next + offset + line * kCacheLine;
      non_temporal ? __builtin_prefetch(address, 0, 0) : __builtin_prefetch(address, 0, 2);
    }
  }

  WEFT_INLINE void step() {
    request(0, 1);
    next += stride;
  }
};

// Up to kPanelRows rows. Row-major up to kMaxRowMajorRows, else transposed: one row in each lane.
template <typename T>
struct Panel {
  float* words;
  int64_t num_rows, in_features;

  bool is_row_major() const { return num_rows <= kMaxRowMajorRows; }
  int64_t lanes() const { return round_up(num_rows, kLanes); }
  int64_t size() const {
    return (is_row_major() ? num_rows : lanes()) * get_padded_words<T>(in_features);
  }

  // Source is T, or any float type if T is float.
  template <typename Source = T>
  void pack(c10::function_ref<const std::type_identity_t<Source>*(int64_t)> get_row) const {
    const int64_t stride = get_padded_words<T>(in_features);
    thread_local Scratch scratch;
    float* staged = is_row_major() ? words : scratch.reserve(kLanes * stride);
    for (int64_t first = 0; first < num_rows; first += kLanes) {
      const int64_t count = std::min(kLanes, num_rows - first);
      for (int64_t i = 0; i < count; ++i)
        to_words<Source, kPaired<T>>(staged + i * stride, get_row(first + i), in_features);
      if (is_row_major()) return;
      std::fill(staged + count * stride, staged + kLanes * stride, 0.f);
      transpose(words + first, lanes(), staged, stride, kLanes, stride);
    }
  }

  // Both counts are whole vectors.
  static void transpose(float* dst, int64_t dst_stride, const float* src, int64_t src_stride,
                        int64_t src_rows, int64_t src_columns) {
    for (int64_t i = 0; i < src_rows; i += kLanes) {
      for (int64_t j = 0; j < src_columns; j += kLanes) {
        at::vec::transpose_mxn<float, kLanes, kLanes>(src + i * src_stride + j, src_stride,
                                                      dst + j * dst_stride + i, dst_stride);
      }
    }
  }
};

// The sums of adjacent lanes of `a`, then those of `b`.
WEFT_INLINE Vec add_adjacent_lanes(Vec a, Vec b) {
#ifdef CPU_CAPABILITY_AVX2
  return __m256(_mm256_permute4x64_pd(__m256d(_mm256_hadd_ps(a, b)), 0b11'01'10'00));
#else
  const auto [even, odd] = at::vec::deinterleave2(a, b);
  return even + odd;
#endif
}

// The totals of four vectors, a quarter of the lanes each.
WEFT_INLINE Vec merge_four_sums(const Vec* sums) {
  return add_adjacent_lanes(add_adjacent_lanes(sums[0], sums[1]),
                            add_adjacent_lanes(sums[2], sums[3]));
}

// Four rows against Count rows of a panel. Each result holds the four products, a quarter of its
// lanes each.
template <int Count, typename T>
WEFT_INLINE void dot_tile(Vec* results, const T* const* rows, const float* words,
                          int64_t in_features,
                          Prefetcher& prefetcher) {
  constexpr int64_t kStep = kLanes * kPerWord<T>;
  const int64_t stride = get_padded_words<T>(in_features);
  Vec sums[Count][4];
  WEFT_UNROLL for (int n = 0; n < 4 * Count; ++n)
    sums[n / 4][n % 4] = Vec(0);
  const auto step = [&](int64_t i, int64_t count) __attribute__((always_inline)) {
    WEFT_UNROLL for (int r = 0; r < 4; ++r) {
      if (r * kStep * sizeof(T) % kCacheLine == 0) prefetcher.step();
      const Vec row = load_words(rows[r] + i, count);
      WEFT_UNROLL for (int m = 0; m < Count; ++m) {
        sums[m][r] = multiply_add<kPaired<T>>(sums[m][r], row, load(words + m * stride));
      }
    }
    words += kLanes;
  };
  int64_t i = 0;
  for (; i + kStep <= in_features; i += kStep) step(i, kStep);
  if (i < in_features) step(i, in_features - i);
  WEFT_UNROLL for (int m = 0; m < Count; ++m)
    results[m] = merge_four_sums(sums[m]);
}

template <typename Format>
struct QuantizedRow {
  const uint8_t* bytes;
  const typename Format::Scale* scales;
  int64_t block_k;
};

// The same for quantized rows. Each block of columns is summed unscaled, and then scaled once.
template <int Count, typename Format>
WEFT_INLINE void dot_tile(Vec* results, const QuantizedRow<Format>* rows, const float* words,
                          int64_t in_features, Prefetcher& shared_prefetcher) {
  constexpr int64_t kBytesPerColumn = 4 * Format::kBits / 8;
  const Prefetcher prefetcher = shared_prefetcher;
  if (prefetcher.stride) shared_prefetcher.next += in_features * kBytesPerColumn;
  const uint8_t* bytes[] = {rows[0].bytes, rows[1].bytes, rows[2].bytes, rows[3].bytes};
  Vec totals[Count][4];
  WEFT_UNROLL for (int n = 0; n < 4 * Count; ++n)
    totals[n / 4][n % 4] = Vec(0);
  for (int64_t i = 0, block = 0; i < in_features; ++block) {
    Vec sums[Count][4];
    WEFT_UNROLL for (int n = 0; n < 4 * Count; ++n)
      sums[n / 4][n % 4] = Vec(0);
    const auto step = [&](int64_t first) __attribute__((always_inline)) {
      Vec inputs[Count * kDecodeVectors];
      WEFT_UNROLL for (int n = 0; n < Count * kDecodeVectors; ++n)
        inputs[n] =
            load(words + n / kDecodeVectors * in_features + first + n % kDecodeVectors * kLanes);
      WEFT_UNROLL for (int r = 0; r < 4; ++r) {
        Vec values[kDecodeVectors];
        load_quantized<Format>(values, bytes[r], first);
        WEFT_UNROLL for (int n = 0; n < Count * kDecodeVectors; ++n) {
          Vec& sum = sums[n / kDecodeVectors][r];
          sum = at::vec::fmadd(values[n % kDecodeVectors], inputs[n], sum);
        }
      }
    };
    const int64_t end = std::min(i + rows->block_k, in_features);
    for (; i + 2 * kDecodeWidth <= end; i += 2 * kDecodeWidth) {
      prefetcher.request(i * kBytesPerColumn, 2 * kDecodeWidth * kBytesPerColumn / kCacheLine);
      step(i);
      step(i + kDecodeWidth);
    }
    if (i < end) [[unlikely]]
      step(i);
    i = end;
    WEFT_UNROLL for (int n = 0; n < 4 * Count; ++n) {
      const int m = n / 4, r = n % 4;
      const Vec scale(Format::decode_scale(rows[r].scales[block]));
      totals[m][r] = at::vec::fmadd(sums[m][r], scale, totals[m][r]);
    }
  }
  WEFT_UNROLL for (int m = 0; m < Count; ++m)
    results[m] = merge_four_sums(totals[m]) * Vec(kDecodeFactor<Format>);
}

template <typename Format>
inline void to_words(float* words, QuantizedRow<Format> row, int64_t in_features) {
  for (int64_t i = 0; i < in_features; ++row.scales) {
    const Vec scale(Format::decode_scale(*row.scales) * kDecodeFactor<Format>);
    for (const int64_t end = std::min(i + row.block_k, in_features); i < end; i += kDecodeWidth) {
      Vec values[kDecodeVectors];
      load_quantized<Format>(values, row.bytes, i);
      WEFT_UNROLL for (int v = 0; v < kDecodeVectors; ++v)
        store(words + i + v * kLanes, values[v] * scale);
    }
  }
}

// out[m * stride + n] = (panel row m) . rows[n], for kLanes rows and a row-major panel. Row is a
// pointer to T or a QuantizedRow.
template <typename T, typename Row>
void dot_rows(float* out, int64_t stride, const Panel<T>& panel, const Row* rows,
              Prefetcher& shared_prefetcher) {
  constexpr int kGroups = kLanes / 4;
  Vec sums[kGroups][kMaxRowMajorRows];
  Prefetcher prefetcher = shared_prefetcher;
  for (int group = 0; group < kGroups; ++group) {
    for (int64_t m = 0; m < panel.num_rows; m += kRowsPerTile) {
      prefetcher.stride = m ? 0 : shared_prefetcher.stride;
      dispatch_constant<kRowsPerTile>(
          panel.num_rows - m, [&](auto count) __attribute__((always_inline)) {
            dot_tile<count>(&sums[group][m], rows + 4 * group,
                            panel.words + m * get_padded_words<T>(panel.in_features),
                            panel.in_features,
                            prefetcher);
          });
    }
  }
  shared_prefetcher.next = prefetcher.next;
  for (int64_t m = 0; m < panel.num_rows; ++m) {
    WEFT_UNROLL for (int remaining = kGroups / 2; remaining; remaining /= 2) {
      for (int g = 0; g < remaining; ++g)
        sums[g][m] = add_adjacent_lanes(sums[2 * g][m], sums[2 * g + 1][m]);
    }
    store(out + m * stride, sums[0][m]);
  }
}

// A matrix of words with any strides; `steps` is the dimension that a product sums over.
struct WordMatrix {
  const float* base;
  int64_t num_rows, steps, row_stride, step_stride;
};

template <bool Paired, int Rows, int Vectors>
void outer_tile(float* out, const float* panel, const float* words, const WordMatrix& shape,
                bool accumulate, Prefetcher& shared_prefetcher) {
  Vec sums[Rows * Vectors];
  WEFT_UNROLL for (int r = 0; r < Rows; ++r) {
    WEFT_UNROLL for (int n = r * Vectors; n < (r + 1) * Vectors; ++n) {
      sums[n] = accumulate ? load(out + n * kLanes) : Vec(0);
    }
  }
  Prefetcher prefetcher = shared_prefetcher;
  const int64_t row_stride = shape.row_stride, step_stride = shape.step_stride;
  for (int64_t remaining = shape.steps; remaining;
       --remaining, panel += Vectors * kLanes, words += step_stride) {
    prefetcher.step();
    WEFT_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec word(words[r * row_stride]);
      WEFT_UNROLL for (int v = 0; v < Vectors; ++v) {
        Vec& sum = sums[r * Vectors + v];
        sum = multiply_add<Paired>(sum, load(panel + v * kLanes), word);
      }
    }
  }
  shared_prefetcher = prefetcher;
  WEFT_UNROLL for (int r = 0; r < Rows; ++r) {
    WEFT_UNROLL for (int n = r * Vectors; n < (r + 1) * Vectors; ++n)
      store(out + n * kLanes, sums[n]);
  }
}

// out[row][lane] (+)= the sum over steps of matrix[row][step] * panel[step][lane]. The prefetcher's
// stride is given for one word of the matrix.
template <bool Paired>
void outer_rows(float* out, const float* panel, int64_t lanes, const WordMatrix& matrix,
                bool accumulate, Prefetcher& prefetcher) {
  const int64_t stride = prefetcher.stride;
  dispatch_constant<kPanelVectors>(lanes / kLanes, [&](auto vectors) {
    int64_t row = 0;
    const auto run_tiles = [&]<int Rows>() {
      prefetcher.stride = stride * Rows;
      for (; row + Rows <= matrix.num_rows; row += Rows) {
        outer_tile<Paired, Rows, decltype(vectors)::value>(out + row * lanes, panel,
                                                           matrix.base + row * matrix.row_stride,
                                                           matrix, accumulate, prefetcher);
      }
    };
    constexpr int kSums = kRegisters * 3 / 4;
    run_tiles.template operator()<std::min(kSums / decltype(vectors)::value, 12)>();
    run_tiles.template operator()<4>();
    run_tiles.template operator()<1>();
  });
  prefetcher.stride = stride;
}

}  // namespace weft
