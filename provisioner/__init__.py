"""Lease the best-connected GPUs of a machine and start NVSHMEM jobs on them."""
