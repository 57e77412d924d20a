"""The child process of `engine.Engine`: starts vLLM and serves the parent's calls."""

import asyncio
import contextlib
import random
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

from vllm import AsyncEngineArgs, SamplingParams
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_weft.benchmark.engine import EngineSpec
from vllm_weft.benchmark.workloads import Workload
from vllm_weft.compat.vllm_engine import call_core_utility
from vllm_weft.plugin import engine_status
from vllm_weft.plugin.common import WeftPlatform


class Driver:
    """Holds vLLM's `AsyncLLM`, which unlike its `LLM` also runs data-parallel ranks."""

    def __init__(self, spec: EngineSpec) -> None:
        parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(usage="vLLM's engine flags"))
        options = parser.parse_args([f"--model={spec.model}", *spec.flags])
        arguments = AsyncEngineArgs.from_cli_args(options)
        arguments.disable_log_stats = True  # The metrics would drain the step counts.
        if spec.num_kv_tokens and not arguments.kv_cache_memory_bytes:
            bytes_per_token = _get_kv_bytes_per_token(arguments)
            arguments.kv_cache_memory_bytes = spec.num_kv_tokens * bytes_per_token
            arguments.gpu_memory_utilization = 0.01  # vLLM still checks that this is free.
        self.engine = AsyncLLM.from_engine_args(arguments)
        self.ready_time = time.time()

    async def get_status(self) -> dict[str, Any]:
        config = self.engine.vllm_config
        return {
            "ready_time": self.ready_time,
            "num_blocks": config.cache_config.num_gpu_blocks,
            "is_dummy": config.load_config.load_format == "dummy",
        }

    async def describe_model(self) -> dict[str, Any]:
        """`plugin` is None if it is off. `load_options` are for transformers."""
        model, plugin = self.engine.model_config, None
        if isinstance(current_platform, WeftPlatform):
            results = await call_core_utility(self.engine.engine_core, engine_status.get_status)
            plugin = {k: v for k, v in results[min(results)].items() if k != "records"}
        load_options = {
            "pretrained_model_name_or_path": model.model,
            "revision": model.revision,
            "trust_remote_code": model.trust_remote_code,
            **(model.hf_overrides if isinstance(model.hf_overrides, dict) else {}),
        }
        return {
            "plugin": plugin,
            "load_options": load_options,
            "max_model_len": model.max_model_len,
            "is_fp32": model.dtype.itemsize == 4,
        }

    async def call_worker(self, method: str) -> Any:
        """Call a worker extension method on every rank, and return rank 0's result."""
        return (await self.engine.collective_rpc(method))[0]

    async def drain_step_counts(self) -> list[tuple[int, int]]:
        results = await call_core_utility(self.engine.engine_core, engine_status.drain_step_counts)
        return [pair for pairs in results.values() for pair in pairs]

    async def encode_text(self, text: str) -> list[int]:
        tokenizer = self.engine.tokenizer
        return list(text.encode() if tokenizer is None else tokenizer.encode(text))

    async def generate_answer(self, text: str, max_tokens: int) -> dict[str, Any]:
        tokenizer = self.engine.tokenizer
        if getattr(tokenizer, "chat_template", None):
            chat = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_dict=False
            )
        else:
            prompt = await self.encode_text(text)
        return (await self.generate([list(prompt)], max_tokens))[0]

    async def generate(
        self, prompts: list[list[int]], max_tokens: int, ignore_eos: bool = False
    ) -> list[dict[str, Any]]:
        """For each prompt, the greedy `answer`, its `tokens`, and the `logprobs` of both."""
        params = SamplingParams(
            temperature=0,
            max_tokens=max_tokens,
            ignore_eos=ignore_eos,
            logprobs=0,
            prompt_logprobs=0,
        )
        if len(prompts) > 1:  # They must share one step.
            await self.engine.pause_generation(mode="keep", clear_cache=False)
        requests = [await self._add_request(p, params, f"text-{n}") for n, p in enumerate(prompts)]
        if len(prompts) > 1 and await self.engine.is_paused():
            await self.engine.resume_generation()
        return [_format_completion(await request.get()) for request in requests]

    async def score_tokens(self, token_ids: list[int]) -> tuple[list[float], list[bool]]:
        """The fields of `accuracy.Scores`."""
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        output = await (await self._add_request(token_ids, params, "score")).get()
        steps = zip(token_ids[1:], output.prompt_logprobs[1:], strict=True)
        entries = [step[token] for token, step in steps]
        return [entry.logprob for entry in entries], [entry.rank == 1 for entry in entries]

    async def measure_latency_ms(self, workload: Workload, seed: int) -> float:
        """End-to-end latency of `workload` on each data-parallel rank, with random prompts.

        The requests are queued before timing starts, so every round runs the same batches.
        """
        vocabulary, rng = range(self.engine.model_config.get_vocab_size()), random.Random(seed)
        params = SamplingParams(
            **workload.sampling, max_tokens=workload.output_len, ignore_eos=True, detokenize=False
        )
        await self.engine.pause_generation(mode="keep", clear_cache=False)
        requests = [
            await self._add_request(
                rng.choices(vocabulary, k=workload.input_len), params, f"{dp_rank}-{n}", dp_rank
            )
            for n in range(workload.num_requests)
            for dp_rank in range(self.engine.vllm_config.parallel_config.data_parallel_size)
        ]
        await self.engine.is_paused()  # Returns after the engine has received the requests.
        start = time.perf_counter()
        await self.engine.resume_generation()
        for request in requests:
            await request.get()
        return (time.perf_counter() - start) * 1e3

    async def _add_request(
        self, prompt: list[int], params: Any, request_id: str, dp_rank: int = 0
    ) -> Any:
        """Return the queue that receives the request's only output."""
        params.output_kind = RequestOutputKind.FINAL_ONLY
        inputs = {"prompt_token_ids": prompt}
        return await self.engine.add_request(request_id, inputs, params, data_parallel_rank=dp_rank)


def _get_kv_bytes_per_token(arguments: AsyncEngineArgs) -> int:
    model = arguments.create_model_config()
    if model.is_hybrid or model.is_attention_free:
        raise ValueError(
            "Two engines share this device, and a cache of recurrent state cannot be sized from "
            "the token count. Pass --kv-cache-memory-bytes and --gpu-memory-utilization 0.01."
        )
    num_kv_heads = max(model.get_total_num_kv_heads() // arguments.tensor_parallel_size, 1)
    num_layers = model.get_total_num_hidden_layers()
    return int(2 * num_kv_heads * model.get_head_size() * num_layers * model.dtype.itemsize)


def _format_completion(output: Any) -> dict[str, Any]:
    (answer,), prompt = output.outputs, list(output.prompt_token_ids)
    steps = zip(
        [*prompt[1:], *answer.token_ids],
        [*output.prompt_logprobs[1:], *answer.logprobs],
        strict=True,
    )
    return {
        "answer": answer.text,
        "prompt_tokens": len(prompt),
        "prompt_token_ids": prompt,
        "tokens": list(answer.token_ids),
        "logprobs": [step[token].logprob for token, step in steps],
    }


async def _serve_requests(pipe: Connection) -> None:
    driver = Driver(pipe.recv())
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                method, args = await asyncio.to_thread(pipe.recv)
                pipe.send(await getattr(driver, method)(*args))
    finally:
        driver.engine.shutdown()


if __name__ == "__main__":
    asyncio.run(_serve_requests(Connection(int(sys.argv[1]))))
