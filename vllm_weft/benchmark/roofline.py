"""A lower bound on a workload's latency, from the model's weights and the device's peak rates."""

from dataclasses import dataclass

from vllm_weft.benchmark.workloads import Workload


@dataclass
class Roofline:
    """A step is bound by reading its weights once or by its matmuls, whichever is slower.

    Attention is excluded, so the bound is loose for long contexts.
    """

    bytes_per_us: float
    flops_per_us: float
    dense_bytes: float = 0
    dense_numel: float = 0
    expert_bytes: float = 0
    expert_numel: float = 0
    # The LM head runs on one token per request.
    lm_head_bytes: float = 0
    lm_head_numel: float = 0
    # top_k / num_experts.
    active_expert_fraction: float = 1

    def get_latency_ms(self, workload: Workload) -> float:
        prefill = self._get_step_us(
            workload.num_requests * workload.input_len, workload.num_requests
        )
        return (
            prefill
            + (workload.output_len - 1)
            * self._get_step_us(workload.num_requests, workload.num_requests)
        ) / 1e3

    def _get_step_us(self, num_tokens: int, num_requests: int) -> float:
        expert_read_fraction = 1 - (1 - self.active_expert_fraction) ** num_tokens
        bytes_read = (
            self.dense_bytes + self.lm_head_bytes + expert_read_fraction * self.expert_bytes
        )
        num_multiply_adds = num_tokens * (
            self.dense_numel + self.active_expert_fraction * self.expert_numel
        )
        num_multiply_adds += num_requests * self.lm_head_numel
        return max(bytes_read / self.bytes_per_us, 2 * num_multiply_adds / self.flops_per_us)
