"""Ascend NPUs: vllm-ascend is the platform, and the ops and passes run beside its own."""
