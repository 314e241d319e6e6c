"""Ordinary prose that needs no download: the model writes it."""

import torch
from torch import Tensor

from longctx.compression.measurements import shown
from longctx.models.base import LanguageModel
from longctx.runtime.generation import decode_step
from longctx.runtime.prefill import prefill_sequences
from longctx.runtime.runners import runner_for
from longctx.tokenizers import Tokenizer

# Each quarter of them has a story and another kind of text, as the last one is held out.
_OPENINGS = (
    'Chapter One\n\nMrs. Halloway had kept the inn at Dunmere for thirty years. "Shut the door, Thomas," she said,',
    "The harbour town was founded in 1742, and within a generation its merchants",
    'Inspector Vane looked from the doctor to Miss Ferrars. "And you heard nothing?" he asked.',
    "Why do rivers bend? The answer has occupied geologists since",
    "On the ninth day out from Lisbon, Captain Moreau called the mate to his cabin and",
    "The city council voted on Tuesday to rebuild the old market, after a debate in which",
    "It was past midnight when Judith Crane reached the farm, and old Mr. Pell",
    "Few people have changed a craft as much as the printer Anna Reuter, who was born in",
)
_LIKELIEST = 100  # with fewer, a small model repeats itself


@torch.no_grad()
def write_prose(model: LanguageModel, tokenizer: Tokenizer, length: int, seed: int) -> Tensor:
    """Return texts of about `length` tokens each, end to end."""
    prompts = [torch.tensor(tokenizer.encode(text)[: length // 2], device=model.device) for text in _OPENINGS]
    start = torch.tensor(tokenizer.encode_prompt(""), dtype=torch.long, device=model.device)
    is_text = torch.tensor([bool(tokenizer.decode([token])) for token in range(model.config.vocab)])
    is_text[[*model.config.eos_token_ids]] = False
    runner, sequences = runner_for(model), [model.new_sequence() for _ in prompts]
    logits = model.head(torch.stack(prefill_sequences(runner, sequences, [torch.cat([start, x]) for x in prompts])))
    generator, columns = torch.Generator().manual_seed(seed), []
    for sequence in sequences:
        sequence.reserve(length)
    for _ in shown("Writing prose", range(length - max(each.length for each in sequences)), "steps"):
        best, tokens = logits.float().cpu().where(is_text, -torch.inf).topk(min(_LIKELIEST, len(is_text)))
        columns.append(tokens.gather(1, best.softmax(-1).multinomial(1, generator=generator)))
        logits = decode_step(runner, sequences, columns[-1][:, 0].to(model.device))
    return torch.cat([x.cpu() for pair in zip(prompts, torch.cat(columns, 1), strict=True) for x in pair])
