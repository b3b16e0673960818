"""Convolution: an implicit matrix product over every mainloop, and a direct stencil for few channels."""
