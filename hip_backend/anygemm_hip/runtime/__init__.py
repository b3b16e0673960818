"""The libraries of ROCm: the HIP runtime, hipRTC and the code object manager."""
