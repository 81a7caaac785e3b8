"""Edits, saving and resuming for a model that DistributedDataParallel or FSDP2 has wrapped."""
