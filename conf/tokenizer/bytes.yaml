# One token a byte. Nothing to train or download.
path: bytes
