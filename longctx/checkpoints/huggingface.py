"""Folders and hub repositories in the format of transformers. None of their code is ever run."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from longctx.checkpoints import foreign_quantized
from longctx.checkpoints.checkpoint import Checkpoint, checked_generation, parameter_shapes, with_starting_values
from longctx.checkpoints.expert_stacks import split_experts, stack_experts
from longctx.checkpoints.key_tables import export_weights, foreign_names, import_weights
from longctx.checkpoints.weights import Weights, read_weights, write_weights
from longctx.errors import CheckpointError, abridge
from longctx.files import interpreting, naming_file, plain_names, read_json_object, write_json
from longctx.files.hub import Hub
from longctx.models.config import ModelConfig
from longctx.models.keys import HfFormat, KeyTable
from longctx.models.registry import FAMILIES, parse_model_config
from longctx.tokenizers import fetch_with_tokenizer, tokenizer_in

log = logging.getLogger(__name__)

_FORMATS = {form.model_type: form for family in FAMILIES.values() for form in family.hf_formats}
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
_GENERATION_FILE = "generation_config.json"
_GENERATION_FIELDS = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")  # once in config.json
_HEAD = "lm_head.weight"
PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
PEFT_HEADER = "longctx_adapter.json"


def download(repo: str, hub: Hub, *, weights: bool = True) -> Path:
    """Fetch a repository's settings and tokenizer and then, if its type is supported, one copy of its weights."""
    index, *spare = (f"{name}.index.json" for name in _WEIGHT_FILES)
    spare += foreign_quantized.SETTINGS_FILES
    folder = fetch_with_tokenizer(hub, repo, ["config.json", PEFT_CONFIG, _GENERATION_FILE, index], spare)
    if (folder / PEFT_CONFIG).is_file():
        return hub.fetch(repo, [*PEFT_WEIGHTS, PEFT_HEADER])
    if not (folder / "config.json").is_file():
        if "gguf" in repo.lower():  # as such repositories are named
            raise foreign_quantized.gguf_refusal(repo)
        raise CheckpointError(f"{repo} has no config.json, so it is not a transformers model.")
    if weights:
        read_hf_config(folder, repo)
        for name in _weight_names(folder):
            files = _weight_files(folder, name)
            folder = hub.fetch(repo, files)
            if all((folder / file).is_file() for file in files):
                break
    return folder


def read_hf_config(folder: Path, name: str | None = None) -> tuple[ModelConfig, HfFormat, dict[str, Any]]:
    """The model's settings, its type and its generation settings."""
    source = read_json_object(folder / "config.json")
    model_type = str(source.get("model_type"))
    if model_type not in _FORMATS:
        raise CheckpointError(f"The model type {model_type} is not supported. These are: {', '.join(_FORMATS)}.")
    foreign_quantized.refuse_by_config(folder, source, name or str(folder))
    with naming_file(path := folder / _GENERATION_FILE):
        older = {name: source[name] for name in _GENERATION_FIELDS if source.get(name) is not None}
        generation = checked_generation(read_json_object(path) if path.is_file() else older)
    form = _FORMATS[model_type]
    with interpreting(folder / "config.json"):
        settings = form.read_config(source) | _special_ids(source, generation)
    with naming_file(folder / "config.json"):
        config = parse_model_config(settings)
        parameter_shapes(config)
    return config, form, generation


def read_hf(folder: Path, name: str | None = None) -> Checkpoint:
    name = name or str(folder)
    config, form, generation = read_hf_config(folder, name)
    found = _read_all_weights(folder)
    foreign_quantized.refuse_by_weights(found, name)
    shapes = parameter_shapes(config)
    names = foreign_names(form.table, shapes, config.n_layers)
    found = _canonical(stack_experts(_of_the_decoder(found, form, config, name), name), form.table, set(names.values()))
    if config.tie_embeddings and _HEAD in found:
        # Some files store a tied matrix twice, and some under the head's name alone.
        embedding = next(iter(names.values()))
        if found.setdefault(embedding, found[_HEAD]).read().equal(found[_HEAD].read()):
            del found[_HEAD]
        else:
            log.warning("%s says that its embeddings are tied, but holds a different head. Both are kept.", name)
            config = config.replace(tie_embeddings=False)
            shapes = parameter_shapes(config)
    absent = {native for native in config.starting_values() if names[native] not in found}
    shapes = {native: shape for native, shape in shapes.items() if native not in absent}
    weights = with_starting_values(import_weights(found, form.table, shapes, config.n_layers, name), config)
    return Checkpoint(name, config, weights, lambda: tokenizer_in(folder), generation)


def write_hf(checkpoint: Checkpoint, folder: Path, *, remote_code: bool = False) -> None:
    """Fill an empty folder. With `remote_code`, it may carry its own modelling file, which only transformers runs."""
    assert checkpoint.adapter is None, "merge it first"
    if checkpoint.config.decodes_sparsely:
        log.warning("transformers has no routers, so the export is the dense model.")
        checkpoint = checkpoint.with_settings({"sparse": None})
    config = checkpoint.config
    if (form := _format_for(config)) is None:
        raise CheckpointError(_why_none_fits(config, FAMILIES[config.family].hf_formats))
    if form.modeling_file is not None:
        if not remote_code:
            raise CheckpointError(
                f"transformers has no class for this {config.family} model built in. Run it with longctx's engine."
            )
        shutil.copyfile(form.modeling_file, folder / form.modeling_file.name)
    eos = config.eos_token_ids
    ids = {
        "bos_token_id": config.bos_token_id,
        "eos_token_id": list(eos) if len(eos) > 1 else next(iter(eos), None),
        "pad_token_id": config.pad_token_id,
    }
    if (tokenizer := checkpoint.open_tokenizer()) is not None:
        for name, content in tokenizer.hf_files().items():
            (folder / name).write_bytes(content)
        named_class = str(tokenizer.hf_settings.values.get("tokenizer_class"))
        if form.imposes_tokenizer and form.model_type not in named_class.lower():
            log.warning(
                "AutoTokenizer splits text by %s's own rules, which are not this tokenizer's. "
                "Load it with transformers.PreTrainedTokenizerFast.from_pretrained.",
                form.model_type,
            )
    weights = export_weights(checkpoint.weights, form.table, config.n_layers)
    write_weights(folder / _WEIGHT_FILES[0], split_experts(weights) if form.table.experts_apart else weights)
    dtype = str(checkpoint.dtype).removeprefix("torch.")
    identity = {"model_type": form.model_type, "architectures": [form.architecture], "dtype": dtype}
    write_json(folder / "config.json", identity | form.write_config(config) | ids)
    given_ids = {name: value for name, value in ids.items() if value is not None}
    write_json(folder / _GENERATION_FILE, {**checkpoint.generation, **given_ids})


def key_table_for(config: ModelConfig) -> KeyTable:
    """A model that transformers has no class for keeps its own names."""
    return form.table if (form := _format_for(config)) else KeyTable()


def _format_for(config: ModelConfig) -> HfFormat | None:
    """Return the type that the model came as, if that can hold it, or else the first that can."""
    forms = sorted(FAMILIES[config.family].hf_formats, key=lambda form: form.model_type != config.preferred_hf_type)
    return next((form for form in forms if form.unsupported_reason(config) is None), None)


def _why_none_fits(config: ModelConfig, candidates: Sequence[HfFormat]) -> str:
    """Give each reason once. Of a model that came as one type, only that type's is of interest."""
    types_by_reason = defaultdict[str | None, list[str]](list)
    for form in candidates:
        types_by_reason[form.unsupported_reason(config)].append(form.model_type)
    lacking = f"transformers has no class for this {config.family} model"
    commonest, names = max(types_by_reason.items(), key=lambda item: len(item[1]))
    if len(names) >= max(sum(not form.is_only_read for form in candidates), 2):
        return f"{lacking}: {commonest}."
    own = {reason: [name] for reason, names in types_by_reason.items() if (name := config.preferred_hf_type) in names}
    reasons = "".join(f" It is no {' or '.join(names)}: {why}." for why, names in (own or types_by_reason).items())
    return f"{lacking}.{reasons} Keep it in the native format, and open it with longctx.load."


def _special_ids(source: Mapping[str, Any], generation: Mapping[str, Any]) -> dict[str, Any]:
    def ids(name: str) -> list[Any]:
        given = [generation.get(name), source.get(name), (source.get("text_config") or {}).get(name)]
        flat = [token for value in given for token in (value if isinstance(value, list) else [value])]
        return list(dict.fromkeys(token for token in flat if isinstance(token, int) and token >= 0))  # -1 means none

    single = {name: next(iter(ids(name)), None) for name in ("bos_token_id", "pad_token_id")}
    return single | {"eos_token_ids": ids("eos_token_id")}


def _weight_names(folder: Path) -> Sequence[str]:
    """In order of preference. A config may name its own file."""
    named = read_json_object(folder / "config.json").get("transformers_weights")
    return plain_names([str(named).removesuffix(".index.json")], folder / "config.json") if named else _WEIGHT_FILES


def _weight_files(folder: Path, name: str) -> list[str]:
    index = folder / f"{name}.index.json"
    if not index.is_file() or (folder / name).is_file():
        return [name]
    listed = read_json_object(index).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise CheckpointError(f"{index} has no weight_map. Fetch the file again.")
    return plain_names(sorted(set(map(str, listed.values()))), index)


def _read_all_weights(folder: Path) -> Weights:
    names = _weight_names(folder)
    name = next((name for name in names if (folder / name).exists() or (folder / f"{name}.index.json").exists()), None)
    if name is None:
        foreign_quantized.refuse_gguf(folder)
        raise CheckpointError(f"{folder} has no weights: no {' or '.join(names)}, and no index of shards.")
    weights: Weights = {}
    for file in _weight_files(folder, name):
        shard = read_weights(folder / file)
        if twice := weights.keys() & shard.keys():
            raise CheckpointError(
                f"{folder / file} repeats {abridge(twice)} from another shard. Fetch the model again."
            )
        weights |= shard
    return weights


def _of_the_decoder(found: Weights, form: HfFormat, config: ModelConfig, source: str) -> Weights:
    parts_of = {key: [part for part in form.table.unused_parts if part in key.split(".")] for key in found}
    if parts := [part for part in form.table.unused_parts if any(part in each for each in parts_of.values())]:
        log.info("Reading the text model of %s, without its %s.", source, " and ".join(parts))
    renamed = {form.table.renamed(key): lazy for key, lazy in found.items() if not parts_of[key]}
    unused = set(form.unused_modules(config))
    return {key: lazy for key, lazy in renamed.items() if key.rpartition(".")[0] not in unused}


def _canonical(found: Weights, table: KeyTable, expected: set[str]) -> Weights:
    """Drop the buffers, and restore the prefix that a bare decoder lacks."""
    prefix = table.optional_prefix
    return {
        prefix + name if prefix + name in expected and prefix + name not in found else name: lazy
        for name, lazy in found.items()
        if not name.endswith(table.ignored)
    }
