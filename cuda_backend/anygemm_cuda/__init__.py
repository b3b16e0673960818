"""The CUDA back end: `universal` on any NVIDIA GPU, and the tuned `sm80` and `sm90` mainloops."""
