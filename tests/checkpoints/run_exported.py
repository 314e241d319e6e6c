"""Runs exported folders through transformers, in a process that cannot import longctx."""

import sys

import torch
import transformers

sys.modules["longctx"] = None


@torch.no_grad()
def results(folder, ids, mask):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, output_loading_info=True
    )
    assert not any(report.values()), report
    cache, pieces, stop = None, [], 0
    for piece in ids.split([3, 1, ids.shape[1] - 5, 1], 1):
        stop += piece.shape[1]
        logits, cache = model(piece, mask[:, :stop], cache=cache).to_tuple()
        pieces.append(logits)

    widths = []
    model.cross_decoder.layers[0].register_forward_hook(lambda module, inputs, output: widths.append(output.shape[1]))
    model.self_decoder.register_forward_hook(lambda module, inputs, output: widths.append(output.shape[1]))
    options = {"attention_mask": mask, "max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    found = {"greedy": model.generate(ids, **options)[:, -12:], "widths": list(widths), "pieces": torch.cat(pieces, 1)}
    found["beams"] = [model.generate(ids, **options, num_beams=3, use_cache=cached) for cached in (True, False)]
    model.save_pretrained(f"{folder}-again")
    return found | {"logits": model(ids).logits, "loss": model(ids, labels=ids).loss, "kv_layers": len(cache.layers)}


if __name__ == "__main__":
    inputs = torch.load("inputs.pt")
    torch.save({folder: results(folder, *inputs) for folder in sys.argv[1:]}, "results.pt")
