"""Gradients and batching for the fused operations. `anygemm.torch` and `anygemm.jax` both build on it."""
