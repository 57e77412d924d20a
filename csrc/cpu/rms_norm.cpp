// RMSNorm, alone or after an add. Threads split the rows.
#include "norm.h"

namespace weft::norm {

void rms_norm(const Tensor& y, const MaybeTensor& rstd, const MaybeTensor& residual_out,
              const Tensor& x, const MaybeTensor& residual, const MaybeTensor& gamma,
              const MaybeTensor& beta, double epsilon) {
  require((x.dim() == 2 || x.dim() == 3) && x.numel() && bool(residual_out) == bool(residual));
  const int64_t hidden_size = x.size(-1), num_rows = x.numel() / hidden_size,
                num_heads = num_rows / x.size(0);
  for (const Tensor* tensor :
       {&x, &y, residual_out ? &*residual_out : &x, residual ? &*residual : &x}) {
    require(*tensor, x.scalar_type(), x.sizes());
  }
  require(!rstd ||
          (rstd->numel() == num_rows && rstd->is_contiguous() && rstd->dtype() == at::kFloat));
  thread_local Scratch gamma_floats, beta_floats, row_scratch;
  Norm norm = make_norm(hidden_size, epsilon, gamma, gamma_floats);
  norm.beta = convert_to_floats(beta, hidden_size, beta_floats);
  float* rstds = data<float>(rstd);

  dispatch_dtype(x.scalar_type(), [&]<typename T>() {
    const Rows<T> ys(y), residual_outs(residual_out), xs(x), residuals(residual);
    parallel_for(num_rows, hidden_size, [&](int64_t begin, int64_t end) {
      float* row_buffer = row_scratch.reserve(hidden_size);
      for (int64_t row = begin; row < end; ++row) {
        const int64_t token = row / num_heads, head = row % num_heads;
        const T *x_row = xs(token, head), *residual_row = residuals(token, head);
        T* sum = residual_outs(token, head);
        const float result = norm(ys(token, head), row_buffer, [=](int64_t i, int64_t count) {
          if (!residual_row) return load(x_row + i, count);
          const Vec added = load(x_row + i, count) + load(residual_row + i, count);
          store(sum + i, added, count);
          return added;
        });
        if (rstds) rstds[row] = result;
      }
    });
  });
}
WEFT_EXPORT(rms_norm)

Tensor rms_norm_op(const Tensor& x, const MaybeTensor& gamma, double epsilon) {
  Tensor y = allocate(x.sizes(), x.scalar_type());
  rms_norm(y, {}, {}, x, {}, gamma, {}, epsilon);
  return y;
}
WEFT_EXPORT(rms_norm_op)

std::tuple<Tensor, Tensor, Tensor> npu_add_rms_norm_bias_op(const Tensor& x1, const Tensor& x2,
                                                            const MaybeTensor& gamma,
                                                            const MaybeTensor& beta,
                                                            double epsilon) {
  require(x1.dim());
  at::DimVector rstd_shape(x1.sizes());
  rstd_shape.back() = 1;
  Tensor y = allocate(x1.sizes(), x1.scalar_type()),
         residual_out = allocate(x1.sizes(), x1.scalar_type());
  Tensor rstd = allocate(rstd_shape, at::kFloat);
  rms_norm(y, rstd, residual_out, x1, x2, gamma, beta, epsilon);
  return {y, rstd, residual_out};
}
WEFT_EXPORT(npu_add_rms_norm_bias_op)

void add_rms_norm_op(const Tensor& x, const Tensor& residual, const MaybeTensor& gamma,
                     double epsilon) {
  rms_norm(x, {}, residual, x, residual, gamma, {}, epsilon);
}
WEFT_EXPORT(add_rms_norm_op)

}  // namespace weft::norm
