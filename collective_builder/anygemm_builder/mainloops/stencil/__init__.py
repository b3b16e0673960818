"""The `stencil` mainloop, which convolves few channels directly."""
