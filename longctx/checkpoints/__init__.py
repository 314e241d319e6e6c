"""The native format, and readers and writers of foreign ones. See docs/checkpoints.md."""
