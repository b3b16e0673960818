"""The `sm80` and `sm90` mainloops, which use the matrix units."""
