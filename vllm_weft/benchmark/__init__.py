"""Benchmarks engines and ops against their baselines."""
