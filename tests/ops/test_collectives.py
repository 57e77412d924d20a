import pytest
import torch
from vllm.distributed import get_tp_group

from vllm_weft.ops import collectives

weft = torch.ops.weft


def create_input(num_tokens, dtype=torch.float32):
    return torch.arange(1, num_tokens * 4 + 1).view(num_tokens, 4).to(dtype)


def get_local_shard(x):
    group = get_tp_group()
    padded = torch.cat((x, x.new_zeros(-len(x) % group.world_size, x.shape[1])))
    return padded.chunk(group.world_size)[group.rank_in_group]


def check_values():
    group = get_tp_group()
    tp_size, assert_equal = (
        group.world_size,
        lambda a, b: torch.testing.assert_close(a, b, atol=0, rtol=0),
    )
    for num_tokens in (1, 2, 3, 5, 12):
        x, shard = create_input(num_tokens), get_local_shard(create_input(num_tokens))
        assert_equal(weft.maybe_chunk_residual(shard, x), shard)
        assert_equal(weft.maybe_chunk_residual(shard, x.t().contiguous().t()), shard)
        assert_equal(weft.maybe_chunk_residual(x, x), x if num_tokens > 1 else shard)
        summed = weft.reduce_scatter_rows(x * (group.rank_in_group + 1), tp_size)
        assert_equal(summed, shard * sum(range(1, tp_size + 1)))
        for dtype in (torch.float32, torch.bool, torch.float8_e4m3fn):
            assert_equal(
                weft.all_gather_rows(shard.to(dtype), num_tokens).float(), x.to(dtype).float()
            )
        assert_equal(weft.gather_packed(weft.pack_own_rows(x, tp_size), tp_size), x)
        nan_padded = torch.where(shard == 0, torch.nan, shard)
        weft.zero_padding_(nan_padded, num_tokens)
        assert_equal(nan_padded, shard)
    with pytest.raises(ValueError, match="x has 7 rows: neither the residual's 12"):
        weft.maybe_chunk_residual(create_input(7), create_input(12))


@pytest.mark.parametrize("size", [2, 3, 4])
def test_collectives_support_any_token_count_and_tp_size(ranks, size):
    ranks.run(size, check_values)


def check_registration():
    x, shard = create_input(5), get_local_shard(create_input(5))
    for op, args in {
        weft.maybe_chunk_residual: (shard, x),
        weft.reduce_scatter_rows: (x, 2),
        weft.all_gather_rows: (shard, 5),
        weft.zero_padding_: (shard + 1, 5),
        weft.reduce_scatter_norm_gather: (x, shard, torch.ones(4), 1e-6, 0.5),
        weft.gather_packed: (x, 2),
        weft.assume_replicated: (x,),
    }.items():
        torch.library.opcheck(op.default, args)
    # Most of what these return is never written, so its values cannot be compared.
    for op, args in {weft.pack_shard: (shard, 5), weft.pack_own_rows: (x, 2)}.items():
        torch.library.opcheck(op.default, args, test_utils=("test_schema", "test_faketensor"))


def test_opcheck(ranks):
    ranks.run(2, check_registration)


def test_residual_is_not_chunked_without_a_process_group():
    assert torch.equal(
        collectives.maybe_chunk_residual(create_input(3), create_input(3) + 1), create_input(3) + 1
    )
