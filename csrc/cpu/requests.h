// Checks of a batch's requests, for the kernels that take `query_start_loc`.
#pragma once

#include "support.h"

namespace weft {

inline void check_query_range(const int32_t* query_start_loc, int64_t request, int64_t num_tokens) {
  const int32_t start = query_start_loc[request], end = query_start_loc[request + 1];
  TORCH_CHECK_INDEX(0 <= start && start <= end && end <= num_tokens, "query_start_loc[", request,
                    "]=", start, " and its successor ", end,
                    " must not decrease, and must be in [0, ", num_tokens, "]");
}

}  // namespace weft
