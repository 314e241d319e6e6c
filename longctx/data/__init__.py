"""From files to batches: sources -> documents -> token cache -> samples -> a seeded mixture. See docs/data.md."""
