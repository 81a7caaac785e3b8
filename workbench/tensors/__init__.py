"""Fast passes over tensors that know nothing about models: chunks, bit masks, thresholds and checksums."""
