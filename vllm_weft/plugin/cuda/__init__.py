"""The NVIDIA platform: vLLM's worker, attention and NCCL, with the plugin's kernels and passes."""
