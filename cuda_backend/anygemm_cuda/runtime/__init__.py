"""The NVIDIA driver, NVRTC, and the array libraries whose memory is CUDA's."""
