"""The machine: its devices, its allocator, and the optional packages that it has."""
