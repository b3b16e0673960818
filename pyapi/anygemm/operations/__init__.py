"""The public operations. Each reads its keywords into a request, which `planning` runs."""
