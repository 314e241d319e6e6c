# With YOCO's ids and markers. Offline, set tokenizer.path to the ranks file.
path: cl100k_base
