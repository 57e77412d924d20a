// Lets calls to an op in torch.ops.weft reach its kernel without passing through Python, which
// would cost more than the kernel does at a few tokens. Arguments that the kernel rejects still
// go to the op's Python code, which reshapes them, runs the reference or raises a clear error.
// So do mutated arguments that may overlap, which are found here from the op's schema.
#include <ATen/core/dispatch/Dispatcher.h>

#include "aliasing.h"
#include "support.h"

namespace weft::dispatch {

struct FastPathKernel final : c10::OperatorKernel {
  c10::OperatorHandle kernel;
  c10::SafeKernelFunction python_fallback;
  std::vector<size_t> mutated_indices;

  FastPathKernel(const c10::OperatorHandle& op, c10::OperatorHandle kernel)
      : kernel(kernel), python_fallback(op.getComputedKernelForDispatchKey(c10::DispatchKey::CPU)) {
    for (size_t index = 0; index < op.schema().arguments().size(); ++index) {
      const c10::AliasInfo* alias = op.schema().arguments()[index].alias_info();
      if (alias && alias->isWrite()) mutated_indices.push_back(index);
    }
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    for (const size_t index : mutated_indices) {
      if (!arguments[index].isTensor()) continue;
      if (has_overlap(arguments, index)) return python_fallback.callBoxed(op, keys, stack);
      const Tensor& tensor = arguments[index].toTensor();
      if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    }
    c10::Stack saved = *stack;  // a call consumes its stack
    try {
      kernel.redispatchBoxed(keys, stack);
    } catch (const UnsupportedArguments&) {
      *stack = std::move(saved);
      python_fallback.callBoxed(op, keys, stack);
    }
  }

  static bool has_overlap(c10::ArrayRef<c10::IValue> arguments, size_t index) {
    const Tensor& tensor = arguments[index].toTensor();
    for (size_t other = 0; other < arguments.size(); ++other) {
      if (other == index || !arguments[other].isTensor()) continue;
      if (may_overlap(tensor, arguments[other].toTensor())) return true;
    }
    return may_overlap_itself(tensor);
  }
};

struct IgnoreWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void register_fast_path(std::string op_name, std::string kernel_name) {
  static auto* library =
      new torch::Library(torch::Library::IMPL, "weft", c10::DispatchKey::CPU, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  auto functor =
      std::make_unique<FastPathKernel>(dispatcher.findSchemaOrThrow(op_name.c_str(), ""),
                                       dispatcher.findSchemaOrThrow(kernel_name.c_str(), ""));
  IgnoreWarnings ignore_warnings;  // PyTorch warns of any replaced kernel
  c10::WarningUtils::WarningHandlerGuard guard(&ignore_warnings);
  library->impl(op_name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(functor)));
}

TORCH_LIBRARY_FRAGMENT(weft_cpu, m) { m.def("register_fast_path", &register_fast_path); }

}  // namespace weft::dispatch
