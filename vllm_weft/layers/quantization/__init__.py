"""Quantized checkpoints on the CPU platform. Weights stay packed, and activations unquantized."""
