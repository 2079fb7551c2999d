"""Prove with a real NVSHMEM program that a set of GPUs works. The program is `launch.agent.verify_pe`."""
