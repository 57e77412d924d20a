// Activations times a block of weight rows, on one thread. Weights stream from memory once, in
// order, and stay in cache for every panel.
#pragma once

#include <span>

#include "tiles.h"

namespace weft {

constexpr int64_t kBlockRows = 48;

// Appends panels, without memory yet, for `num_rows` more rows.
template <typename T>
void add_panels(std::vector<Panel<T>>& panels, int64_t num_rows, int64_t in_features) {
  for (int64_t first = 0; first < num_rows; first += kPanelRows) {
    panels.push_back({nullptr, std::min(kPanelRows, num_rows - first), in_features});
  }
}

// Allocates the panels in `scratch` and fills them; `get_row` numbers rows across all of them.
template <typename T, typename Operand>
void pack_panels(std::vector<Panel<Operand>>& panels, Scratch& scratch,
                 c10::function_ref<const T*(int64_t)> get_row) {
  if (panels.empty()) return;
  int64_t size = 0;
  for (const auto& panel : panels) size += panel.size();
  float* words = scratch.reserve(size);
  for (auto& panel : panels) panel.words = std::exchange(words, words + panel.size());
  parallel_for(panels.size(), size / panels.size(), [&](int64_t begin, int64_t end) {
    int64_t first = 0;
    for (int64_t p = 0; p < end; first += panels[p++].num_rows) {
      if (p >= begin) panels[p].template pack<T>([&](int64_t row) { return get_row(first + row); });
    }
  });
}

// T is float if the matrix is quantized.
template <typename T>
class WeightBlock {
 public:
  // `num_rows` is at most kBlockRows. The scratch holds the block if it must be converted.
  WeightBlock(const WeightMatrix& matrix, int64_t expert, int64_t first_row, int64_t num_rows,
              Scratch& scratch)
      : matrix_(matrix),
        bytes_(matrix.get_row(expert, first_row)),
        expert_(expert),
        first_row_(first_row),
        num_rows_(num_rows),
        in_features_(matrix.in_features),
        scratch_(scratch) {}

  // out[m * kBlockRows + n] = (panel row m) . (weight row n) + that row's bias. `bias` is null, or
  // has an element for each row of each expert.
  template <typename Bias = T>
  void multiply(float* out, const Panel<T>& panel, const Bias* bias = nullptr) {
    panel.is_row_major() ? multiply_row_major(out, panel) : multiply_transposed(out, panel);
    is_cached_ = true;
    if (!bias) return;
    for_each_vector(num_rows_, [&](int64_t i, int64_t count) {
      const Vec addend = load(bias + expert_ * matrix_.num_rows + first_row_ + i, count);
      for (int64_t offset = i; offset < panel.num_rows * kBlockRows; offset += kBlockRows)
        store(out + offset, load(out + offset) + addend);
    });
  }

 private:
  Prefetcher make_prefetcher(int64_t bytes_ahead, int64_t stride) const {
    return {reinterpret_cast<const char*>(bytes_) + bytes_ahead, is_cached_ ? 0 : stride};
  }

  // Calls body(get_row), where get_row(n) is a row for `dot_rows` and `to_words`.
  template <typename Body>
  WEFT_INLINE void dispatch_rows(Body&& body) const {
    if constexpr (std::is_same_v<T, float>) {
      if (matrix_.scales) {
        return matrix_.dispatch_format([&]<typename Format>() {
          body([&](int64_t n) {
            return QuantizedRow<Format>{bytes_ + n * matrix_.row_bytes,
                                        matrix_.get_scales<Format>(expert_, first_row_ + n),
                                        matrix_.block_k};
          });
        });
      }
    }
    body([&](int64_t n) { return reinterpret_cast<const T*>(bytes_) + n * in_features_; });
  }

  void multiply_row_major(float* out, const Panel<T>& panel) const {
    constexpr int64_t kPrefetchDistance = 4096;
    Prefetcher prefetcher = make_prefetcher(4 * matrix_.row_bytes + kPrefetchDistance, kCacheLine);
    dispatch_rows([&](auto get_row) {
      for (int64_t first = 0; first < num_rows_; first += kLanes) {
        decltype(get_row(0)) rows[kLanes];
        for (int64_t n = 0; n < kLanes; ++n) rows[n] = get_row(std::min(first + n, num_rows_ - 1));
        dot_rows(out + first, kBlockRows, panel, rows, prefetcher);
      }
    });
  }

  void multiply_transposed(float* out, const Panel<T>& panel) {
    // This many steps of a panel fit in the L2 cache.
    constexpr int64_t kSteps = 1024;
    if (!words_.base) words_ = get_word_matrix();
    const int64_t rows_ahead = words_.base == static_cast<const void*>(bytes_) ? 16 : kBlockRows;
    Prefetcher prefetcher =
        make_prefetcher(rows_ahead * matrix_.row_bytes, ceil_div(matrix_.row_bytes, words_.steps));
    alignas(kCacheLine) float sums[kBlockRows * kPanelRows];
    const int64_t lanes = panel.lanes();
    for (int64_t step = 0; step < words_.steps; step += kSteps) {
      WordMatrix part = words_;
      part.base += step;
      part.steps = std::min(kSteps, words_.steps - step);
      outer_rows<kPaired<T>>(sums, panel.words + step * lanes, lanes, part, step > 0, prefetcher);
    }
    Panel<T>::transpose(out, kBlockRows, sums, lanes, round_up(num_rows_, kLanes), lanes);
  }

  WordMatrix get_word_matrix() const {
    const int64_t steps = ceil_div(in_features_, kPerWord<T>);
    if (steps * sizeof(float) == matrix_.row_bytes && (kPaired<T> || sizeof(T) == sizeof(float))) {
      return {reinterpret_cast<const float*>(bytes_), num_rows_, steps, steps, 1};
    }
    // The extra vector keeps rows from sharing cache sets.
    const int64_t stride = get_padded_words<T>(in_features_) + kLanes;
    float* words = scratch_.reserve(num_rows_ * stride);
    dispatch_rows([&](auto get_row) {
      for (int64_t n = 0; n < num_rows_; ++n) {
        to_words(words + n * stride, get_row(n), in_features_);
      }
    });
    return {words, num_rows_, steps, stride, 1};
  }

  const WeightMatrix& matrix_;
  const uint8_t* bytes_;
  int64_t expert_, first_row_, num_rows_, in_features_;
  Scratch& scratch_;
  WordMatrix words_{};
  bool is_cached_ = false;
};

// Distributes `num_groups` x `num_columns` over threads, calling body(group, first column, count)
// for blocks of at most kBlockRows columns. `cost` is the work for one column.
inline void parallel_for_blocks(int64_t num_groups, int64_t num_columns, int64_t cost,
                                c10::function_ref<void(int64_t, int64_t, int64_t)> body) {
  const int64_t num_blocks = ceil_div(num_columns, kBlockRows);
  parallel_for(num_groups * num_blocks, cost * kBlockRows, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t first = block % num_blocks * kBlockRows;
      body(block / num_blocks, first, std::min(kBlockRows, num_columns - first));
    }
  });
}

}  // namespace weft
