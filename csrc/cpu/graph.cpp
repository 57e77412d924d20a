// The CPU's counterpart of a CUDA graph: records the dispatcher's calls with their arguments, and
// replays them on the same memory with no Python. A segment keeps its tensors alive.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <cstring>
#include <string_view>

#include "support.h"

namespace weft::graph {

struct Call {
  c10::OperatorHandle op;
  c10::Stack arguments;
  // Later calls read these, so a replay copies its results into them.
  std::vector<Tensor> outputs;
};
using Segment = std::vector<Call>;

struct Recorder {
  at::CallbackHandle callback;
  // Ops whose inner calls are recorded instead.
  std::vector<std::string> inlined_ops;
  Segment segment;
  // Whether a recorded call is running. Its inner calls replay with it.
  bool is_in_call = false;
  std::string error;
};
thread_local std::optional<Recorder> recorder;

struct CallContext final : at::ObserverContext {
  CallContext(c10::OperatorHandle op, c10::ArrayRef<const c10::IValue> inputs)
      : call{op, c10::Stack(inputs.begin(), inputs.end()), {}} {}
  Call call;
};

// False for a value that Python could branch on, such as the result of `item`.
bool append_tensors(const c10::IValue& value, std::vector<Tensor>& tensors) {
  if (value.isTensor()) {
    tensors.push_back(value.toTensor());
  } else if (value.isTensorList()) {
    for (const c10::IValue& item : value.toListRef()) tensors.push_back(item.toTensor());
  }
  return value.isTensor() || value.isTensorList() || value.isNone();
}

// Whether the call only allocates memory or makes a view, which the recorded outputs hold already.
bool computes_nothing(const Call& call) {
  const std::string_view name = call.op.schema().name();
  if (name.starts_with("aten::empty") || name.starts_with("aten::new_empty")) return true;
  if (call.op.schema().is_mutable() || call.outputs.empty()) return false;
  return std::ranges::all_of(call.outputs, [&](const Tensor& output) {
    return std::ranges::any_of(call.arguments, [&](const c10::IValue& argument) {
      return argument.isTensor() && argument.toTensor().defined() && output.defined() &&
             argument.toTensor().is_alias_of(output);
    });
  });
}

std::unique_ptr<at::ObserverContext> on_call_start(const at::RecordFunction& function) {
  const auto name = function.operator_name();
  if (!recorder || recorder->is_in_call || !name || name->name.starts_with("weft_cpu::graph_") ||
      std::ranges::count(recorder->inlined_ops, name->name)) {
    return nullptr;
  }
  recorder->is_in_call = true;
  const auto op = c10::Dispatcher::singleton().findSchema(*name).value();
  return std::make_unique<CallContext>(op, function.inputs());
}

void on_call_end(const at::RecordFunction& function, at::ObserverContext* context) {
  if (!context) return;
  recorder->is_in_call = false;
  Call& call = static_cast<CallContext*>(context)->call;
  bool is_static = !call.op.hasTag(at::Tag::dynamic_output_shape);
  for (const c10::IValue& output : function.outputs()) {
    is_static &= append_tensors(output, call.outputs);
  }
  if (!is_static) recorder->error = call.op.schema().name() + " returns a data-dependent value";
  // Such as the fake tensors of a compilation that the function triggers.
  if (std::ranges::any_of(call.outputs, [](const Tensor& output) {
        return output.defined() &&
               (!output.is_cpu() || output.key_set().has(c10::DispatchKey::Python));
      })) {
    recorder->error = call.op.schema().name() + " returns a tensor that is not a plain CPU tensor";
  }
  if (recorder->error.empty() && !computes_nothing(call)) {
    recorder->segment.push_back(std::move(call));
  }
}

void graph_begin(std::vector<std::string> inlined_ops) {
  TORCH_CHECK(!recorder, "this thread is already recording a graph");
  const auto callback = at::RecordFunctionCallback(on_call_start, on_call_end)
                            .needsInputs(true)
                            .needsOutputs(true)
                            .scopes({at::RecordScope::FUNCTION});
  recorder.emplace(Recorder{at::addThreadLocalCallback(callback), std::move(inlined_ops)});
}

void delete_segment(void* segment) { delete static_cast<Segment*>(segment); }

// The calls since the last segment, owned by a tensor whose length is their count. Null inside a
// recorded call.
MaybeTensor graph_take_segment() {
  TORCH_CHECK(recorder, "this thread is not recording a graph");
  if (recorder->is_in_call) return std::nullopt;
  auto* segment = new Segment(std::exchange(recorder->segment, {}));
  return at::for_blob(segment->data(), {static_cast<int64_t>(segment->size())})
      .context(segment, delete_segment)
      .options(at::kByte)
      .make_tensor();
}

// Returns why the recording cannot replay, or an empty string.
std::string graph_end() {
  TORCH_CHECK(recorder, "this thread is not recording a graph");
  at::removeCallback(recorder->callback);
  return std::exchange(recorder, std::nullopt)->error;
}

void copy_result(const Tensor& output, const Tensor& result) {
  if (!output.defined() || output.data_ptr() == result.data_ptr()) return;
  TORCH_CHECK(output.sizes() == result.sizes() && output.dtype() == result.dtype(),
              "a replayed call returned shape ", result.sizes(), ", and the recorded one ",
              output.sizes());
  if (output.is_contiguous() && result.is_contiguous()) {
    std::memcpy(output.data_ptr(), result.data_ptr(), output.nbytes());
  } else {
    output.copy_(result);
  }
}

void graph_replay_segment(const Tensor& owner) {
  const auto* segment = owner.storage().data_ptr().cast_context<Segment>(delete_segment);
  TORCH_CHECK_VALUE(segment, "owner is not a result of graph_take_segment");
  c10::Stack stack;
  std::vector<Tensor> results;
  for (const Call& call : *segment) {
    stack = call.arguments;
    call.op.callBoxed(stack);
    results.clear();
    for (const c10::IValue& result : stack) append_tensors(result, results);
    for (size_t index = 0; index < call.outputs.size(); ++index) {
      copy_result(call.outputs[index], results.at(index));
    }
  }
}

TORCH_LIBRARY_FRAGMENT(weft_cpu, m) {
  m.def("graph_begin", &graph_begin);
  m.def("graph_take_segment", &graph_take_segment);
  m.def("graph_end", &graph_end);
  m.def("graph_replay_segment", &graph_replay_segment);
}

}  // namespace weft::graph
