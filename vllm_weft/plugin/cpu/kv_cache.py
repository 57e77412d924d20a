"""A request's KV cache size, from the cache specs and the grouping that vLLM's scheduler uses."""

from collections.abc import Container
from dataclasses import replace

from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
from vllm.v1.kv_cache_interface import KVCacheGroup, KVCacheLayerConfig


def compute_max_request_bytes(
    config: VllmConfig, layer_configs: dict[str, KVCacheLayerConfig]
) -> int:
    """The bytes that a request of `max_model_len` tokens occupies on the rank with these layers.

    Every pipeline stage must call this: stages share block ids, so each allocates the blocks of
    all cache groups, including groups in which it has no layer.
    """
    pp_group = get_pp_group()
    stages = [
        pp_group.broadcast_object(layer_configs, src=stage) for stage in range(pp_group.world_size)
    ]
    groups = get_global_kv_cache_groups(config, stages)
    one_block = get_kv_cache_config_builder(config).get_kv_cache_config_from_groups(
        config, [_restrict_group(group, layer_configs) for group in groups], num_blocks=1
    )
    # Each tensor's size is that of the one allocation which they share.
    block_bytes: int = max((tensor.size for tensor in one_block.kv_cache_tensors), default=0)
    num_blocks: int = sum(group.max_allocated_blocks_per_request(config) for group in groups)
    return num_blocks * block_bytes


def _restrict_group(group: KVCacheGroup, layer_names: Container[str]) -> KVCacheGroup:
    """`group` with only these layers. vLLM 0.35 has no `KVCacheGroup.for_layers`."""
    specs = {name: spec for name, spec in group.kv_cache_specs.items() if name in layer_names}
    return replace(group, kv_cache_specs=specs)
