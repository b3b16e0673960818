"""The HIP back end: `universal` on AMD GPUs, with their matrix instructions."""
