"""The machine: its GPUs, links and NICs, where they are read from, and which to choose."""
