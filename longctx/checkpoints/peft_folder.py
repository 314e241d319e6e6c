"""An adapter folder in peft's format. Ours has one more file, with the model's settings and a mark of its base."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field

from longctx.checkpoints import migrations
from longctx.checkpoints.adapter import Adapter
from longctx.checkpoints.checkpoint import Checkpoint, checked_generation
from longctx.checkpoints.checksums import checked_on_reading, write_with_checksums
from longctx.checkpoints.huggingface import PEFT_CONFIG, PEFT_HEADER, PEFT_WEIGHTS, key_table_for
from longctx.checkpoints.peft_keys import PeftNames, export_tensors, import_tensors, saved_vocabulary
from longctx.checkpoints.weights import Weights, read_weights
from longctx.config.schema import Fraction
from longctx.config.settings import Settings
from longctx.errors import CheckpointError
from longctx.files import naming_file, read_json_object, read_versioned, write_json
from longctx.models.config import ModelConfig, resolve_aliases
from longctx.models.matrices import projections
from longctx.models.registry import meta_model, parse_model_config
from longctx.tokenizers import tokenizer_in

FORMAT_VERSION = 1

# With any of these, the adapter is more than Wx + sBAx.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "arrow_config", "kasa_config"),
    *("layer_replication", "target_parameters", "trainable_token_indices"),
)
# Any other initialisation also changes the base.
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")


class _LoraSettings(Settings):
    """What the arithmetic needs of peft's config. Ranks come from the tensors."""

    model_config = ConfigDict(extra="ignore")

    lora_alpha: float
    lora_dropout: Fraction = 0.0
    use_rslora: bool = False
    revision: str | None = None  # of the base
    alpha_pattern: dict[re.Pattern[str], float] | None = None

    def alpha(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        own = (alpha for ending, alpha in patterns if re.fullmatch(rf"(.*\.)?({ending.pattern})", module))
        return next(own, self.lora_alpha) * (math.sqrt(rank) if self.use_rslora else 1)  # it divides by the root


class _Header(Settings):
    model: dict[str, Any]
    generation: Annotated[dict[str, Any], AfterValidator(checked_generation)]
    modules: list[str]
    trained: tuple[str, ...]
    changed_settings: tuple[str, ...] = Field(alias="changed")
    base_mark: list[float]
    checksums: dict[str, int] | None


def peft_names(config: ModelConfig) -> PeftNames:
    parameters = meta_model(config).named_parameters(remove_duplicate=False)
    return PeftNames(key_table_for(config), {name: tuple(each.shape) for name, each in parameters}, config.n_layers)


def base_of(folder: Path) -> str:
    base = read_json_object(folder / PEFT_CONFIG).get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise CheckpointError(f"{folder / PEFT_CONFIG} names no base_model_name_or_path.")
    return base


def base_revision(folder: Path) -> str | None:
    revision = read_json_object(folder / PEFT_CONFIG).get("revision")
    return None if revision is None else str(revision)


def write_adapter(checkpoint: Checkpoint, folder: Path) -> None:
    """Fill an empty folder with what has been trained. The base is only named."""
    adapter, config, names = checkpoint.adapter, checkpoint.config, peft_names(checkpoint.config)
    assert adapter is not None
    weights, trained, ties = dict(checkpoint.weights), set(adapter.trained), _ties(config)
    for head, embedding in ties.items():
        weights[head] = weights[embedding]
        trained |= {head} if embedding in trained else set()
    file, factors, saved = export_tensors(adapter, weights, trained, names)
    checksums = write_with_checksums(folder / PEFT_WEIGHTS[0], file)

    usual = next(iter(adapter.factors.values()))
    fused = {module: each for module, each in factors.items() if each.rank != usual.rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "revision": adapter.revision,
        "r": usual.rank,
        "lora_alpha": usual.alpha,
        "lora_dropout": adapter.dropout,
        "target_modules": list(factors),
        "rank_pattern": {module: each.rank for module, each in fused.items()},
        "alpha_pattern": {module: each.alpha for module, each in fused.items()},
        "fan_in_fan_out": any(key.transposed for key in names.table.keys),
        "modules_to_save": saved or None,
        "ensure_weight_tying": not trained.isdisjoint(ties),
    }
    write_json(folder / PEFT_CONFIG, settings)
    header = {
        "format_version": FORMAT_VERSION,
        "model": config.stored() | {"quantization": config.quantization},
        "generation": checkpoint.generation,
        "modules": list(adapter.factors),
        "trained": adapter.trained,
        "changed": adapter.changed,
        "base_mark": _fingerprint(checkpoint.weights, adapter),
        "checksums": checksums,
    }
    write_json(folder / PEFT_HEADER, header)
    checkpoint.save_tokenizer(folder)


def read_adapter(folder: Path, base: Checkpoint, name: str, *, transplanted: bool = False) -> Checkpoint:
    """`base` with the folder's adapter on it. A base that is not its own keeps the settings that the run left alone."""
    settings, header = _read_settings(folder), _read_header(folder)
    stored, changed = (resolve_aliases(header.model), header.changed_settings) if header else ({}, ())
    brought = changed if base.config.is_quantized else (*changed, "quantization")
    taken = {key: value for key, value in stored.items() if not transplanted or key in brought}
    with naming_file(folder / PEFT_HEADER):
        config = parse_model_config(base.config.to_dict() | taken)
    path = next((folder / file for file in PEFT_WEIGHTS if (folder / file).exists()), folder / PEFT_WEIGHTS[0])
    file = read_weights(path)
    if header and header.checksums is not None:
        file = checked_on_reading(file, header.checksums, path)
    model = meta_model(config)
    by_token = [f"{model.embedding_name}.weight", f"{model.head_name}.weight"]
    config = config.replace(vocab_size=saved_vocabulary(file, peft_names(config), by_token) or config.vocab)
    modules = header.modules if header else projections(model)
    factors, replaced = import_tensors(file, peft_names(config), settings.alpha, modules, bool(header), path)
    for head, embedding in _ties(config).items():
        if head not in replaced and embedding not in replaced:
            continue
        pair = [replaced.setdefault(each, base.weights[embedding]) for each in (head, embedding)]
        if pair[0].read().equal(pair[1].read()):
            del replaced[head]
        else:  # unless told otherwise, peft trains the two apart
            config = config.replace(tie_embeddings=False)

    weights = base.weights | replaced
    if short := [each for each in by_token if each in weights and weights[each].shape[0] != config.vocab]:
        raise CheckpointError(
            f"{name} has a vocabulary of {config.vocab:,} and {base.name} one of {base.config.vocab:,}, and it "
            f"does not hold {short[0]}. Give the resized base, or save the adapter with save_embedding_layers=True."
        )
    trained = header.trained if header else tuple(replaced)
    if missing := set(trained) - replaced.keys():
        raise CheckpointError(f"{path} lacks {min(missing)}. Fetch or copy the adapter again.")
    revision = None if transplanted else settings.revision
    return replace(
        base.with_config(config, {each: replaced[each] for each in trained}),
        name=name,
        adapter=Adapter(base.name, factors, trained, settings.lora_dropout, changed, revision=revision),
        open_tokenizer=lambda: tokenizer_in(folder) or base.open_tokenizer(),
        generation=header.generation if header and not transplanted else base.generation,
    )


def is_own_base(folder: Path, adapted: Checkpoint) -> bool:
    """Whether the base has the weights that the adapter was trained on, as far as its folder can tell."""
    assert adapted.adapter is not None
    header = _read_header(folder)
    # Loosely, because the base may have been read in bf16 then.
    return header is None or all(
        math.isclose(old, new, rel_tol=1e-2, abs_tol=1e-6)
        for old, new in zip(header.base_mark, _fingerprint(adapted.weights, adapted.adapter), strict=False)
    )


def _fingerprint(weights: Weights, adapter: Adapter) -> list[float]:
    """A few entries of the last adapted matrix. Hashing a base would take as long as loading it."""
    return weights[f"{max(adapter.factors)}.weight"].read()[:8, :8].flatten().tolist()


def _ties(config: ModelConfig) -> dict[str, str]:
    """Map a tied head's weight to the embedding's."""
    model = meta_model(config)
    return {f"{model.head_name}.weight": f"{model.embedding_name}.weight"} if config.tie_embeddings else {}


def _read_header(folder: Path) -> _Header | None:
    if not (folder / PEFT_HEADER).is_file():
        return None
    with naming_file(folder / PEFT_HEADER):
        return _Header.parse(migrations.checkpoint_header(read_versioned(folder / PEFT_HEADER, FORMAT_VERSION)))


def _read_settings(folder: Path) -> _LoraSettings:
    path = folder / PEFT_CONFIG
    settings = read_json_object(path)
    if settings.get("peft_type") != "LORA":
        raise CheckpointError(f"{path} has peft_type={settings.get('peft_type')}, and longctx reads only LORA.")
    unsupported = [name for name in _VARIANTS if settings.get(name)]
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        unsupported.append("init_lora_weights")
    if unsupported:
        raise CheckpointError(
            f"{path} has {unsupported[0]}={settings[unsupported[0]]}, and longctx reads only plain LoRA. "
            "Merge the adapter with peft, and give the merged model."
        )
    with naming_file(path):
        return _LoraSettings.parse(settings)
