"""Gives vLLM's models the options that transformers' configs hold under other names."""

from typing import Any


def complete_hf_config(text_config: Any) -> None:
    rope = getattr(text_config, "rope_parameters", None) or {}
    if beta := rope.get("llama_4_scaling_beta"):
        text_config.llama_4_scaling = {
            "beta": beta,
            "original_max_position_embeddings": rope["original_max_position_embeddings"],
        }


def complete_multimodal_config(hf_config: Any) -> None:
    # transformers always gives its images canvas positions; vLLM's default is sequential ones.
    if hf_config.model_type == "minicpmv4_7" and not (
        hasattr(hf_config, "mrope_mode") or hasattr(hf_config, "uses_mrope_canvas")
    ):
        hf_config.uses_mrope_canvas = True
