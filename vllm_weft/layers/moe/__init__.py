"""Mixture-of-experts layers, and the support and routing logic that CUDA and CPU share."""
