"""From a kernel's source to a loaded program, through the memory and disk caches."""
