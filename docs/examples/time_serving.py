"""Time any server of OpenAI's protocol: questions about a document, several clients at once, or a schema's cost.

python time_serving.py ask URL book.txt 29000 "Who tells the story?" "Where does it begin?"
python time_serving.py clients URL 4
python time_serving.py schema URL
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

TOPICS = ["the sea", "a winter journey", "an old clock", "the first railway", "a lost letter", "bees"]
NEW_TOKENS = 128


def stream(client, content, max_tokens):
    """Return the seconds to the first token, the text and the usage."""
    began, first, text = time.perf_counter(), None, ""
    for chunk in client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": content}],
        max_tokens=max_tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    ):
        for choice in chunk.choices:
            if choice.delta.content or choice.finish_reason:
                first, text = first or time.perf_counter() - began, text + (choice.delta.content or "")
    return first, text, chunk.usage


def ask(client, path, characters, *questions):
    document = Path(path).read_text()[: int(characters)]
    for question in questions:
        seconds, _, usage = stream(client, f"{document}\n\n{question}", 1)
        cached = usage.prompt_tokens_details.cached_tokens
        print(f"First token after {seconds:.3f} s; {cached:,} of {usage.prompt_tokens:,} tokens cached")


def clients(client, count):
    def rate(workers):
        began = time.perf_counter()
        with ThreadPoolExecutor(workers) as pool:
            replies = list(pool.map(lambda prompt: stream(client, prompt, NEW_TOKENS), prompts))
        tokens = sum(usage.completion_tokens for _, _, usage in replies)
        return tokens / (time.perf_counter() - began), [text for _, text, _ in replies]

    prompts = [f"Write a long story about {topic}." for topic in TOPICS[: int(count)]]
    rate(len(prompts))  # warms up
    rounds = [(rate(1), rate(len(prompts))) for _ in range(3)]
    one, several = (statistics.median(each[side][0] for each in rounds) for side in (0, 1))
    same = sum(a == b for (_, alone), (_, together) in rounds for a, b in zip(alone, together, strict=True))
    print(f"One client {one:.1f} tokens/s; {count} clients {several:.1f}, which is {several / one:.2f}x")
    print(f"{same} of {3 * len(prompts)} replies were those that they are alone")


def schema(client, rounds=9):
    def seconds_a_token(**options):
        messages = [{"role": "user", "content": "List ten cities in JSON, each with name, population and history."}]
        options |= {"max_tokens": 64, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        chunks = client.chat.completions.create(model=model, messages=messages, **options)
        timed = [(time.perf_counter(), chunk) for chunk in chunks]
        first = next(moment for moment, chunk in timed if chunk.choices[0].delta.content)
        return (timed[-1][0] - first) / (timed[-1][1].usage.completion_tokens - 1)

    fields = {"name": {"type": "string"}, "population": {"type": "integer"}, "history": {"type": "string"}}
    cities = {"type": "array", "minItems": 10, "items": {"type": "object", "properties": fields, "required": [*fields]}}
    held = {"type": "json_schema", "json_schema": {"name": "cities", "schema": cities}}
    pairs = [(seconds_a_token(), seconds_a_token(response_format=held)) for _ in range(int(rounds))]
    free, bound = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratios = sorted(second / first for first, second in pairs)
    print(f"{1000 * free:.1f} ms a token, and {1000 * bound:.1f} under a schema")
    print(f"The ratio of a pair is {statistics.median(ratios):.3f}, from {ratios[0]:.3f} to {ratios[-1]:.3f}")


if __name__ == "__main__":
    what, url, *arguments = sys.argv[1:]
    client = openai.OpenAI(base_url=url, api_key="none", timeout=3600)
    model = client.models.list().data[0].id
    {"ask": ask, "clients": clients, "schema": schema}[what](client, *arguments)
