"""Adds a back end and a pass to vllm-weft."""
