"""A resident model behind OpenAI's protocol, or in a terminal."""
