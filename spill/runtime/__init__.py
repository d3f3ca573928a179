"""What a running plan has: a share of memory, threads, and counters."""
