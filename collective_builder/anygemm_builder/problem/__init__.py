"""What is to be computed: a `Problem`, with its operands, its sink and its tiling."""
