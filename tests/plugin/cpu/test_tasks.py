"""Reranking, speech recognition and LoRA on CPU engines, against transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.support import models
from tests.support.engine import run_engine

pytestmark = pytest.mark.matrix


def test_reranking_scores_match_transformers():
    model, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What is the capital of France?"
    documents = ["Paris is the capital of France.", "Whales are mammals."]

    def rerank(llm):
        return [output.outputs.score for output in llm.score(query, documents)]

    run = run_engine(model, rerank, enforce_eager=True, skip_tokenizer_init=False)

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    inputs = tokenizer([query] * 2, documents, padding=True, return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(model)(**inputs)
    torch.testing.assert_close(torch.tensor(run.result), expected.logits[:, 0], atol=1e-3, rtol=0)


def test_whisper_logprobs_match_transformers():
    model, rate = "openai/whisper-tiny", 16000
    audio = (torch.arange(2 * rate) ** 1.3 / 200).sin().numpy()
    prompt = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"

    def transcribe(llm):
        from vllm import SamplingParams

        request = {"prompt": prompt, "multi_modal_data": {"audio": (audio, rate)}}
        params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
        (result,) = llm.generate(request, params)
        (output,) = result.outputs
        logprobs = [p[t].logprob for t, p in zip(output.token_ids, output.logprobs, strict=True)]
        return result.prompt_token_ids, models.Completion(list(output.token_ids), logprobs)

    sizes = {"max_num_batched_tokens": 2048, "kv_cache_memory_bytes": 128 << 20}
    run = run_engine(model, transcribe, enforce_eager=True, skip_tokenizer_init=False, **sizes)

    prompt_ids, actual = run.result
    extractor = transformers.AutoFeatureExtractor.from_pretrained(model)
    features = extractor(audio, sampling_rate=rate, return_tensors="pt").input_features
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(model)
    expected = models.generate_greedy(
        lambda ids: whisper(features, decoder_input_ids=ids), prompt_ids, 4
    )
    assert actual.tokens == expected.tokens
    torch.testing.assert_close(actual.logprobs, expected.logprobs, atol=5e-3, rtol=0)


def test_a_lora_adapter_matches_the_merged_weights(tmp_path):
    base, adapter = models.save_tiny_model("qwen3", tmp_path / "base"), tmp_path / "adapter"
    merged, rank, tensors = models.load_model.__wrapped__(base), 8, {}
    for name, layer in merged.named_modules():
        if name.endswith(("q_proj", "down_proj")):
            a, b = torch.randn(rank, layer.in_features), torch.randn(layer.out_features, rank) / 50
            layer.weight.data += b @ a
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
    adapter.mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": ["q_proj", "down_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    merged.save_pretrained(tmp_path / "merged")
    prompts = models.random_prompts(1, 41)

    def generate_with_adapter(llm):
        from functools import partial

        from vllm.lora.request import LoRARequest

        from tests.support.engine import generate

        without_adapter = generate(llm, prompts)
        llm.generate = partial(llm.generate, lora_request=LoRARequest("a", 1, str(adapter)))
        return without_adapter, generate(llm, prompts)

    run = run_engine(base, generate_with_adapter, enable_lora=True)

    models.assert_matches_transformers(base, prompts, run.result[0])
    models.assert_matches_transformers(tmp_path / "merged", prompts, run.result[1])
