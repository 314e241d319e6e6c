"""One model on several ranks: in files, and live. Both follow the family's splits. See docs/distributed.md."""
