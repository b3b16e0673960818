"""Quantised arrays: `Quantized`, the checkpoint formats that it reads, and `quantize`."""
