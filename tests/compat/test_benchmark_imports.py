import inspect

import pytest
import torch

from vllm_weft.compat import benchmark_imports


def test_get_view_base_returns_the_root_tensor():
    base = torch.ones(2, 6)

    assert benchmark_imports.get_view_base(base[:, :4].unflatten(1, (2, 2))) is base
    with pytest.raises(ValueError, match=r"shape=\(2, 6\) has no base"):
        benchmark_imports.get_view_base(base)


def test_mark_dynamic_avoids_recompilation():
    graphs, x = [], torch.ones(4)
    compiled = torch.compile(
        lambda x: x + 1, backend=lambda module, _: graphs.append(module) or module, dynamic=False
    )

    benchmark_imports.mark_dynamic(x, 0)
    compiled(x)
    compiled(torch.ones(5))

    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("fused_add_rms_norm", "input residual weight epsilon"),
        ("rotary_embedding", "positions query key head_size cos_sin_cache is_neox"),
        (
            "reshape_and_cache_flash",
            "key value key_cache value_cache slot_mapping kv_cache_dtype k_scale v_scale",
        ),
        (
            "fused_qk_norm_rope",
            "qkv num_heads_q num_heads_k num_heads_v head_dim eps q_weight k_weight "
            "cos_sin_cache is_neox position_ids",
        ),
        (
            "fused_qknorm_rope_cache",
            "qkv q_weight k_weight cos_sin_cache positions slot_mapping key_cache value_cache "
            "num_q_heads num_kv_heads head_dim rotary_dim eps",
        ),
        ("rms_norm_dynamic_per_token_quant", "input weight epsilon quant_dtype scale_ub residual"),
        (
            "rms_norm_per_block_quant",
            "input weight epsilon quant_dtype group_size scale_ub residual is_scale_transposed",
        ),
    ],
)
def test_vllm_kernels_keep_the_positional_order_that_the_baselines_use(name, parameters):
    expected = parameters.split()
    signature = inspect.signature(getattr(benchmark_imports.vllm_ops, name))

    assert list(signature.bind(*expected).arguments) == expected
