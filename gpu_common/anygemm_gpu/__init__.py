"""What the CUDA and HIP back ends share: streams, graph capture and CuPy's arrays."""
