"""What the builder asks of a mainloop and an atom, and the portable mainloops."""
