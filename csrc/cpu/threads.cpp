// Switches the calling thread between OpenMP and the thread pool of threads.h.
#ifdef _OPENMP
#include <omp.h>
#endif

#include "support.h"

namespace weft::threads {

// Stops a thread's pool when that thread exits.
struct PoolOwner {
  std::shared_ptr<ThreadPool> pool = ThreadPool::start(at::get_num_threads());

  ~PoolOwner() {
    ThreadPool::active = nullptr;
    pool->stop();
  }
};

// While the pool is active, PyTorch's and Inductor's loops stay on the calling thread: two sets of
// spinning threads would contend for the cores.
void use_thread_pool([[maybe_unused]] bool enabled) {
#ifdef _OPENMP
  // Threads started by one that OpenMP has bound would all share its core.
  if (enabled == bool(ThreadPool::active) || omp_get_proc_bind() != omp_proc_bind_false) return;
  thread_local const PoolOwner owner;
  ThreadPool* pool = owner.pool.get();
  omp_set_num_threads(enabled ? 1 : pool->num_threads());
  ThreadPool::active = enabled ? pool : nullptr;
#endif
}

TORCH_LIBRARY_FRAGMENT(weft_cpu, m) { m.def("use_thread_pool", &use_thread_pool); }

}  // namespace weft::threads
