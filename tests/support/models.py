"""Tiny random models of real families, and what transformers generates with them.

Every dimension is divisible by 2, 3 and 4, so each model runs at those tensor-parallel sizes.
"""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch

VOCAB_SIZE = 384
_DENSE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 192,
    "intermediate_size": 384,
    "num_hidden_layers": 3,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "rms_norm_eps": 3e-5,
    # Large enough that an error in one token's hidden state changes the next token.
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_QWEN_MOE = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_MIXTRAL = {"num_local_experts": 12, "num_experts_per_tok": 2, "intermediate_size": 96}
_MLA_MOE = {
    "q_lora_rank": 72,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "head_dim": 16,
    # transformers gives the latent norms this epsilon whatever the config says, and vLLM does not.
    "rms_norm_eps": 1e-6,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
}
_GATED_DELTA_NET = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 12,
    "linear_num_value_heads": 24,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_QWEN_SHARED_MOE = _QWEN_MOE | {"shared_expert_intermediate_size": 192}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "qwen3_moe": _QWEN_MOE | {"norm_topk_prob": True},
    "qwen2_moe": _QWEN_SHARED_MOE,
    "mixtral": _MIXTRAL,
    "granitemoe": _MIXTRAL
    | {
        "head_dim": 16,
        "residual_multiplier": 0.6,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
    },
    "gemma3_text": {"sliding_window": 16, "query_pre_attn_scalar": 32, "tie_word_embeddings": True},
    "gemma4_text": {
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "sliding_window": 16,
        "global_head_dim": 64,
        "num_global_key_value_heads": 12,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "enable_moe_block": True,
        "num_experts": 12,
        "top_k_experts": 2,
        "moe_intermediate_size": 48,
    },
    "glm4_moe_lite": _MLA_MOE,
    "deepseek_v2": _MLA_MOE | {"q_lora_rank": None, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _MLA_MOE
    | {"n_group": 3, "topk_group": 2, "rope_parameters": _YARN}
    # The released config has these, which vLLM reads and transformers assumes.
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "qwen3_next": _GATED_DELTA_NET | _QWEN_SHARED_MOE,
    "qwen3_5_text": _GATED_DELTA_NET,
    "qwen3_5_moe_text": _GATED_DELTA_NET | _QWEN_SHARED_MOE,
}


def get_config(family: str) -> dict:
    return _DENSE | FAMILIES[family]


def randomize_norms(model: torch.nn.Module) -> None:
    """Norm weights start out as all ones, which would hide a norm that lost its weight."""
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += torch.randn_like(weight) * 0.2


def randomize_gates(model: torch.nn.Module) -> None:
    """Initially routers have no bias or scale, and recurrent state decays within a few tokens."""
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):
            weight.uniform_(-7, -1)
        elif name.endswith(("dt_bias", "correction_bias", "router.scale", "per_expert_scale")):
            weight += torch.randn_like(weight) * 0.2


def save_tiny_model(family: str, directory: Path, **overrides) -> Path:
    """Write a model with seeded random weights, in fp32 and with no tokenizer."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **(get_config(family) | overrides))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    randomize_norms(model)
    randomize_gates(model)
    model.save_pretrained(directory)
    return directory


def random_prompts(*lengths: int, seed: int = 1) -> list[list[int]]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCAB_SIZE - 8, (n,), generator=generator).tolist() for n in lengths]


@dataclass
class Completion:
    tokens: list[int]
    # Of each generated token.
    logprobs: list[float]


@functools.cache
def load_model(directory: Path):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32).eval()


@torch.no_grad()
def generate_greedy(forward, prompt: list[int], new_tokens: int) -> Completion:
    """`forward` maps a batch of token ids to transformers' output."""
    completion = Completion([], [])
    for _ in range(new_tokens):
        logits = forward(torch.tensor([prompt + completion.tokens])).logits[0, -1]
        logprob, token = logits.log_softmax(-1).max(-1)
        completion.tokens.append(int(token))
        completion.logprobs.append(float(logprob))
    return completion


@torch.no_grad()
def compute_logprobs(directory: Path, prompt: list[int], tokens: list[int]) -> torch.Tensor:
    """transformers' distribution for each of `tokens`, given the prompt and the tokens before."""
    logits = load_model(directory)(torch.tensor([prompt + tokens[:-1]])).logits
    return logits[0, len(prompt) - 1 :].log_softmax(-1)


def assert_completions_match(actual: Completion, expected: Completion) -> None:
    """Equal tokens, and logprobs as close as fp32 sums in another order allow."""
    assert actual.tokens == expected.tokens
    torch.testing.assert_close(actual.logprobs, expected.logprobs, atol=2e-4, rtol=0)


def assert_matches_transformers(
    directory: Path, prompts: list[list[int]], completions: list[Completion]
) -> None:
    for prompt, completion in zip(prompts, completions, strict=True):
        assert completion.tokens
        # If each token is the greedy choice after those before it, greedy decoding gives them all.
        logprobs, tokens = compute_logprobs(directory, prompt, completion.tokens).max(-1)
        assert_completions_match(completion, Completion(tokens.tolist(), logprobs.tolist()))


def compute_logprob_errors(model, prompt, completion):
    """For each generated token, the distance of its logprob from that of transformers in fp32."""
    steps = compute_logprobs(model, prompt, completion.tokens)
    return (steps[range(len(steps)), completion.tokens] - torch.tensor(completion.logprobs)).abs()
