"""The protocols. Each translates its request to jobs, and their events to its response."""
