"""Find why NVSHMEM will fail, or why it did. Every launch imports `preflight`, so this file imports nothing."""
