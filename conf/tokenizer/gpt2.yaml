path: openai-community/gpt2
vocab_size: 50257
