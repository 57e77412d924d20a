"""A vLLM plugin: fused kernels and compile passes that give the same answers, faster."""
