# Python's standard library and help topics, unless data.path names other text.
path: null
seq_len: 256
global_batch_size: 8
