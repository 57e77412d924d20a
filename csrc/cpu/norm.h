// RMSNorm of one row. The row is read once and held in fp32, so the output may overwrite it.
#pragma once

#include <cmath>

#include "support.h"

namespace weft {

struct Norm {
  int64_t hidden_size;
  float epsilon;
  const float *gamma, *beta;
  at::ScalarType gamma_type;  // rows are rounded to it before the product, as in vLLM

  // `load_input(first, count)` gives part of the row, with zeros past `count`. `row_buffer` has
  // space for the row in whole vectors. Returns the reciprocal RMS.
  template <typename T, typename Source>
  float operator()(T* y, float* row_buffer, Source load_input) const {
    Vec squares(0), other_squares(0);
    for_each_vector(hidden_size, [&](int64_t i, int64_t count) {
      const Vec x = load_input(i, count);
      store(row_buffer + i, x);
      // Two alternating sums hide the latency of the addition.
      squares = std::exchange(other_squares, at::vec::fmadd(x, x, squares));
    });
    const float rstd = 1 / std::sqrt(reduce_sum(squares + other_squares) / hidden_size + epsilon);
    dispatch_dtype(gamma_type, [&]<typename Gamma>() { scale<Gamma>(y, row_buffer, rstd); });
    return rstd;
  }

 private:
  template <typename Gamma, typename T>
  void scale(T* y, const float* row_buffer, Vec rstd) const {
    for_each_vector(hidden_size, [=, gamma = gamma, beta = beta](int64_t i, int64_t count) {
      Vec x = load(row_buffer + i) * rstd;
      if (gamma) x = round_to<Gamma>(x) * load(gamma + i);
      if (beta) x = x + load(beta + i);
      store(y + i, x, count);
    });
  }
};

inline Norm make_norm(int64_t hidden_size, double epsilon, const MaybeTensor& gamma,
                      Scratch& scratch) {
  return {hidden_size, float(epsilon), convert_to_floats(gamma, hidden_size, scratch), nullptr,
          gamma ? gamma->scalar_type() : at::kFloat};
}

}  // namespace weft
