"""vLLM's CPU worker, sized from what the machine has and running the plugin's linear layers."""

import contextlib
import logging
import os
from typing import Any

import torch
from vllm import envs
from vllm.config import CompilationMode
from vllm.utils import torch_utils
from vllm.utils.cpu_resource_utils import get_allowed_cpu_list
from vllm.utils.mem_utils import format_gib
from vllm.v1.worker import cpu_worker

from vllm_weft.compat.vllm_cpu import should_warm_up_model
from vllm_weft.layers.quantization.loading import check_quantized_tensors
from vllm_weft.log import logger
from vllm_weft.ops import backend_registry
from vllm_weft.ops.backends.cpu import get_kernel
from vllm_weft.ops.linear import linear
from vllm_weft.ops.registry import Op
from vllm_weft.plugin.cpu import rank_agreement, resources
from vllm_weft.plugin.cpu.affinity import restore_affinity
from vllm_weft.plugin.cpu.graph_wrapper import ModelGraphs
from vllm_weft.plugin.cpu.kv_cache import compute_max_request_bytes
from vllm_weft.plugin.cpu.model_ops import list_model_ops
from vllm_weft.plugin.cpu.platform import WeftCpuPlatform
from vllm_weft.plugin.cpu.sampler_inputs import normalize_sampling_params
from vllm_weft.plugin.cpu.startup_errors import explain_startup_errors
from vllm_weft.selection import cpu_support
from vllm_weft.selection.features import get_or_resolve_plan
from vllm_weft.selection.plan import KernelPlan
from vllm_weft.selection.ranges import to_range

# Steps of up to this many tokens run on the thread pool of csrc/cpu/threads.h.
_SMALL_STEP_TOKENS = 32


def _filter_log_record(record: logging.LogRecord) -> bool:
    """vLLM's advice on preloading is for its own CPU build, and that on threads is for GPUs."""
    return not any(word in str(record.msg) for word in ("LD_PRELOAD", "OMP_NUM_THREADS"))


def _disable_dynamo() -> Any:
    """Run vLLM's `torch.compile` helpers as plain functions.

    Their backend here is "eager", so tracing gains nothing. Shapes and thread counts multiply
    their variants, and the recompile limit is an error for those with `fullgraph=True`.
    """
    return torch.compiler.set_stance("force_eager")


class WeftCpuWorker(cpu_worker.CPUWorker):
    _use_thread_pool: Any = None
    _graph_range = range(0)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The direct parent claims a whole NUMA node for each rank.
        cpu_worker.Worker.__init__(self, *args, **kwargs)
        self.parallel_config.disable_custom_all_reduce = True
        self._local_rank_index, self._num_local_ranks = resources.locate_rank_on_host(
            self.parallel_config, self.local_rank
        )

    def init_device(self) -> None:
        if reason := backend_registry.unavailable("cpu", "cpu"):
            logger.warning("Running on slow PyTorch references: %s", reason)
        if envs.VLLM_CPU_OMP_THREADS_BIND == "nobind":
            self._configure_threads()
        for module in (cpu_worker, torch_utils):
            module.logger.addFilter(_filter_log_record)
        super().init_device()
        parallel = self.parallel_config
        if parallel.nnodes_within_dp > 1:
            WeftCpuPlatform.num_ranks_per_host = parallel.local_world_size
        if parallel.nnodes > 1 or parallel.data_parallel_size_local < parallel.data_parallel_size:
            rank_agreement.check_ranks_agree(self.vllm_config)

    def _configure_threads(self) -> None:
        restore_affinity()
        cpus = get_allowed_cpu_list()
        cores = resources.get_rank_cores(cpus, self._local_rank_index, self._num_local_ranks)
        # Memory lands on the node that first touches it, so a rank must stay on its own.
        if self._num_local_ranks > 1 and len({cpu.numa_node for cpu in cpus}) > 1:
            os.sched_setaffinity(0, [cpu for core in cores for cpu in core])
        if "OMP_NUM_THREADS" not in os.environ:
            num_threads = min(len(cores), resources.get_cpu_quota() / self._num_local_ranks)
            torch.set_num_threads(max(int(num_threads), 1))
            # Without the variable, vLLM would set one thread, as it does for a GPU worker.
            os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        logger.info(
            "Local rank %d of %d on this host computes on %d threads.",
            self._local_rank_index,
            self._num_local_ranks,
            torch.get_num_threads(),
        )

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        if self.model_config.is_hybrid:  # Other models are spared the import of vLLM's layer.
            from vllm_weft.layers.attention import cpu_gated_delta_net

            cpu_gated_delta_net.register_layers()
        with explain_startup_errors(self.model_config), self._check_checkpoint():
            super().load_model(*args, **kwargs)
        for layer in self.get_model().modules():
            if getattr(layer, "cpu_linear", None) is not None:
                layer.cpu_linear = linear.overload
        resources.keep_freed_memory()
        resources.use_huge_pages(self.get_model().parameters())
        # LoRA's matrix products are PyTorch's, and so need OpenMP's threads.
        if linear.get_backend("cpu") == "cpu" and self.lora_config is None:
            self._use_thread_pool = get_kernel("use_thread_pool")

    def list_ops(self, plan: KernelPlan) -> list[Op]:
        """For the report: the plugin's ops that the model calls outside the passes."""
        return list_model_ops(self.get_model(), self.vllm_config, plan)

    def _check_checkpoint(self) -> contextlib.AbstractContextManager[None]:
        is_quantized = self.model_config.quantization is not None
        return check_quantized_tensors() if is_quantized else contextlib.nullcontext()

    def compile_or_warm_up_model(self) -> Any:
        with explain_startup_errors(self.model_config):
            times = super().compile_or_warm_up_model()
        self.model_graphs = ModelGraphs(self.model_runner)
        self._graph_range = to_range(get_or_resolve_plan(self.vllm_config).selections["cpu_graph"])
        return times

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        with self._check_checkpoint():
            super().reload_weights(*args, **kwargs)
        self.model_graphs = ModelGraphs(self.model_runner)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        cpu_support.check_kv_cache(self.vllm_config, kv_cache_config)
        super().initialize_from_config(kv_cache_config)
        resources.use_huge_pages(self.model_runner.kv_caches)

    @resources.reserve_frame_stack
    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        for request in scheduler_output.scheduled_new_reqs:
            if request.sampling_params is not None:
                request.sampling_params = normalize_sampling_params(
                    request.sampling_params,
                    self.model_runner.vocab_size,
                    self.model_config.max_model_len,
                )
        if self._use_thread_pool is not None:
            is_small = scheduler_output.total_num_scheduled_tokens <= _SMALL_STEP_TOKENS
            self._use_thread_pool(is_small and not scheduler_output.scheduled_encoder_inputs)
        with contextlib.ExitStack() as stack:
            if self.compilation_config.mode == CompilationMode.NONE:
                stack.enter_context(_disable_dynamo())
            elif self._can_replay(scheduler_output):
                stack.enter_context(self.model_graphs.install_wrappers())
            return super().execute_model(scheduler_output, *args, **kwargs)

    def _can_replay(self, scheduler_output: Any) -> bool:
        """Whether the step only decodes. A prompt's last chunk may have one token too."""
        if (
            scheduler_output.total_num_scheduled_tokens not in self._graph_range
            or scheduler_output.scheduled_new_reqs
        ):
            return False
        requests, states = scheduler_output.scheduled_cached_reqs, self.model_runner.req_states
        return all(
            num_computed >= states.prefill_len_np[states.req_id_to_index[req_id]]
            for req_id, num_computed in zip(
                requests.req_ids, requests.num_computed_tokens, strict=True
            )
        )

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with _disable_dynamo():
                return super().sample_tokens(*args, **kwargs)
        finally:
            # An engine may run on a thread of the user's, whose own work needs OpenMP back.
            if self._use_thread_pool is not None:
                self._use_thread_pool(False)

    def determine_available_memory(self) -> int:
        if should_warm_up_model(self):
            with explain_startup_errors(self.model_config):
                self.model_runner.warming_up_model()
        available = resources.get_available_memory() // self._num_local_ranks
        # A collective, so a rank calls it even if its own environment sets a size.
        request_bytes = compute_max_request_bytes(
            self.vllm_config, self.get_kv_cache_layer_configs()
        )
        size = self._get_requested_kv_cache_bytes()
        if size is None:
            max_num_seqs = self.scheduler_config.max_num_seqs
            size = resources.compute_default_kv_cache_bytes(available, request_bytes, max_num_seqs)
        elif not 0 < size <= available:
            raise ValueError(
                f"The settings leave {format_gib(size)} GiB for the KV cache, and this rank has "
                f"{format_gib(available)} GiB free. Change --kv-cache-memory-bytes, "
                "VLLM_CPU_KVCACHE_SPACE or --gpu-memory-utilization, or leave them unset."
            )
        logger.info("KV cache: %s of %s GiB free.", format_gib(size), format_gib(available))
        return size

    def _get_requested_kv_cache_bytes(self) -> int | None:
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is not None or cache.gpu_memory_utilization is None:
            return cache.kv_cache_memory_bytes
        return resources.compute_kv_cache_budget(
            cache.gpu_memory_utilization, self._num_local_ranks
        )
