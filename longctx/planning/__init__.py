"""Parameters, FLOPs, memory, traffic and cache size from a config alone. Nothing is allocated."""
