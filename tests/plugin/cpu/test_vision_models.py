"""Vision models whose Python code has effects that a CPU graph must not skip or repeat."""

import pytest
import torch
import transformers

from tests.plugin.cpu.architectures.checkpoint import save_model
from tests.plugin.cpu.architectures.tiny_config import create_tiny_config
from tests.plugin.cpu.architectures.tiny_processor import save_processor
from tests.support import models, vision
from tests.support.engine import generate, run_engine

pytestmark = pytest.mark.matrix

IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def run_and_count_replays(model, prompts, **arguments):
    def job(llm):
        completions = generate(llm, prompts, 8)
        return completions, llm.collective_rpc(lambda worker: worker.model_graphs.num_replays)[0]

    return run_engine(model, job, env=IN_PROCESS, skip_tokenizer_init=False, **arguments).result


def test_a_model_that_scales_its_embeddings_in_place(tmp_path):
    config = create_tiny_config(transformers.LlavaConfig)
    text_config = models.get_config("granitemoe") | {"embedding_multiplier": 12.0}
    config.text_config = transformers.GraniteConfig(**text_config | {"vocab_size": 1024})
    save_processor(config, "<image>", tmp_path)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    save_model(model, tmp_path)
    (prompt,) = models.random_prompts(10)

    (completion,), num_replays = run_and_count_replays(
        tmp_path, [prompt], max_num_batched_tokens=640
    )

    models.assert_completions_match(completion, models.generate_greedy(model, prompt, 8))
    assert num_replays == 7 - 3


def test_a_last_chunk_of_one_image_token(tmp_path):
    model, prompt = vision.save_tiny_vision_model(tmp_path), vision.create_image_prompt(64, 96)
    # The image's six tokens end a prompt of 33.
    prompt["prompt_token_ids"] = [*range(7, 33), vision.START, vision.IMAGE]
    prompts = [*models.random_prompts(5), prompt]

    completions, num_replays = run_and_count_replays(model, prompts, max_num_batched_tokens=32)

    with torch.no_grad():
        expected = vision.generate_with_transformers(model, prompt, 8)
    models.assert_completions_match(completions[1], expected)
    assert num_replays == 2 * 7 - 3
