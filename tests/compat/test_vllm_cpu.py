import inspect
import pickle
import re
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from vllm import SamplingParams
from vllm.config import ParallelConfig
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.worker.cpu import logprob
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.compat.upstream import get_parameter_names, get_source
from vllm_weft.compat import vllm_cpu


def test_sampling_params_properties_read_the_private_fields():
    params = SamplingParams()

    vllm_cpu.set_stop_token_ids(params, {1})
    vllm_cpu.set_bad_words_token_ids(params, [[2]])

    assert (params.all_stop_token_ids, params.bad_words_token_ids) == ({1}, [[2]])


def test_patched_functions_keep_their_interfaces():
    assert "return EngineCoreRequest(" in get_source(InputProcessor.process_inputs)
    names = get_parameter_names(logprob.compute_topk_scores)
    assert names[:3] == ["logits", "num_logprobs", "sampled_token_ids"]
    assert get_parameter_names(CPUWorker._should_warm_up_model) == ["self"]


def test_one_request_has_each_batch_field_that_prompt_logprobs_reads():
    names = set(
        re.findall(r"input_batch\.(\w+)", inspect.getsource(logprob.CPUPromptLogprobsWorker))
    )
    batch = mock.MagicMock(num_scheduled_tokens=[3], query_start_loc=torch.tensor([0, 3]))

    assert names and names <= vars(vllm_cpu._select_request(batch, 0)).keys()


def test_group_timeout():
    timeout = timedelta(seconds=77)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    try:
        assert vllm_cpu.get_group_timeout(dist.group.WORLD) == timeout
    finally:
        dist.destroy_process_group()


def test_num_local_replicas_outlives_the_reset_for_a_dense_model():
    config = ParallelConfig()
    config.data_parallel_size = config.data_parallel_size_local = 3
    vllm_cpu.record_num_local_replicas(config)

    config = pickle.loads(pickle.dumps(config))
    config.reconfigure_for_independent_dp_rank()
    vllm_cpu.record_num_local_replicas(config)

    assert (config.data_parallel_size_local, vllm_cpu.get_num_local_replicas(config)) == (1, 3)
