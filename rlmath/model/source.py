"""Everything about a model that can be known, and checked, before its weights load."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.utils import cached_file

from rlmath.config import ModelSpec
from rlmath.errors import UserError, did_you_mean, first_line
from rlmath.hub import explain_hub_failure, is_hub_id
from rlmath.model.chat import end_of_turn_id
from rlmath.model.manifest import Base, Manifest
from rlmath.model.tokenizer import byte_tokenizer, load_tokenizer

KIMI_LINEAR = "kimi_linear"
_RELEASED_CONFIG_KEYS = ["linear_attn_config", "first_k_dense_replace"]


@dataclass(frozen=True)
class ModelSource:
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]
    weights: str | None
    """A folder or a hub id. None means random weights, drawn from `seed`."""
    revision: str | None
    seed: int
    adapter: Path | None = None
    manifest: Manifest | None = None

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)


def resolve_model(spec: ModelSpec, seed: int = 0) -> ModelSource:
    if spec.path is None:
        tokenizer = _read_tokenizer(spec.tokenizer, None) if spec.tokenizer else byte_tokenizer()
        return _source(_build_config(spec.config or {}, tokenizer), tokenizer, None, None, seed)

    path = _locate(spec.path)
    manifest = Manifest.read(Path(path))
    if manifest is not None and manifest.base is not None:
        source = _resolve_base(manifest.base, Path(path), _read_tokenizer(spec.tokenizer or path, None))
        return dataclasses.replace(source, adapter=Path(path), manifest=manifest)

    config, revision = _read_config(path, spec.revision)
    tokenizer = _read_tokenizer(spec.tokenizer, None) if spec.tokenizer else _read_tokenizer(path, revision)
    source = _source(config, tokenizer, None if spec.random_weights else path, revision, seed)
    return dataclasses.replace(source, manifest=manifest)


def _resolve_base(base: Base, adapter: Path, tokenizer: PreTrainedTokenizerBase) -> ModelSource:
    if base.path is None:
        return _source(AutoConfig.for_model(**(base.config or {})), tokenizer, None, None, base.seed)
    nearby = base.relative_path and adapter / base.relative_path
    try:
        path = _locate(str(nearby) if nearby and nearby.is_dir() else base.path)
    except UserError as error:
        raise UserError(f"{adapter} holds an adapter whose base model is gone. {error}") from error
    config, revision = _read_config(path, base.revision)
    return _source(config, tokenizer, path, revision, base.seed)


def _source(
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    weights: str | None,
    revision: str | None,
    seed: int,
) -> ModelSource:
    text_config = config.get_text_config()
    if config.model_type == KIMI_LINEAR:
        _check_kimi_config(config)
    if max(tokenizer.get_vocab().values()) >= text_config.vocab_size:
        raise UserError(
            f"The tokenizer has {len(tokenizer):,} tokens and the model only {text_config.vocab_size:,}. "
            "Set model.tokenizer to the model's own."
        )
    # It names code files that are not saved along with the config.
    vars(config).pop("auto_map", None)

    ends = [tokenizer.eos_token_id, end_of_turn_id(tokenizer), getattr(text_config, "eos_token_id", None)]
    if weights and _find(weights, "generation_config.json", revision):
        ends.append(GenerationConfig.from_pretrained(weights, revision=revision).eos_token_id)
    stop_ids = {
        token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])
    }
    return ModelSource(config, tokenizer, frozenset(stop_ids), weights, revision, seed)


def _check_kimi_config(config: PreTrainedConfig) -> None:
    rules = {
        "hidden_act must be silu": config.hidden_act == "silu",
        "num_experts_per_token must not exceed num_experts": config.num_experts_per_tok <= config.num_experts,
        "num_key_value_heads must equal num_attention_heads": (
            config.num_key_value_heads == config.num_attention_heads
        ),
        "each layer must be linear_attention or full_attention": (
            set(config.layer_types) <= {"linear_attention", "full_attention"}
        ),
        # The grouped matrix product needs rows that are aligned to 16 bytes.
        "hidden_size and moe_intermediate_size must be multiples of 8": (
            config.hidden_size % 8 == config.moe_intermediate_size % 8 == 0
        ),
    }
    for rule, holds in rules.items():
        if not holds:
            raise UserError(f"In a Kimi Linear config, {rule}.")


def _locate(path: str) -> str:
    """An existing folder as an absolute path, or a hub id as it is."""
    folder = Path(path).expanduser()
    if (folder / "recipe.yaml").is_file() and not (folder / "config.json").is_file():
        raise UserError(f"{path} is a run folder. Name its model/, or one of its checkpoints/step-N/.")
    if folder.is_dir():
        return str(folder.resolve())
    if folder.exists():
        raise UserError(f"{path} is a file. Name the model's folder.")
    if not is_hub_id(path):
        raise UserError(f"The model folder {path} does not exist.")
    return path


def _find(path: str, file: str, revision: str | None) -> str | None:
    return cached_file(path, file, revision=revision, _raise_exceptions_for_missing_entries=False)


def _require(path: str, file: str, revision: str | None) -> str:
    if Path(path).is_dir() and not Path(path, file).is_file():
        raise FileNotFoundError(f"the folder has no {file}.")
    return cached_file(path, file, revision=revision)


@contextmanager
def reading(what: str, path: str) -> Iterator[None]:
    """Turns whatever a library raises for a missing, unreachable or broken file into a short message."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if "out of memory" in str(error):
            raise
        cause = first_line(error) if Path(path).is_dir() else explain_hub_failure(error)
        raise UserError(f"Cannot load the {what} of {path}: {cause}") from error


def _read_config(path: str, revision: str | None) -> tuple[PreTrainedConfig, str | None]:
    """Also pins a hub model to the commit that was read."""
    with reading("config", path):
        file = _require(path, "config.json", revision)
        revision = None if Path(path).is_dir() else Path(file).parent.name
        return AutoConfig.from_pretrained(path, revision=revision, trust_remote_code=False), revision


def _read_tokenizer(path: str, revision: str | None) -> PreTrainedTokenizerBase:
    path = _locate(path)
    with reading("tokenizer", path):
        # Without its files, Transformers builds an empty tokenizer and says nothing.
        if not Path(path, "tokenizer.json").is_file():
            _require(path, "tokenizer_config.json", revision)
        return load_tokenizer(path, revision)


def _build_config(settings: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> PreTrainedConfig:
    settings = dict(settings)
    model_type = settings.pop("model_type", KIMI_LINEAR)
    if model_type not in CONFIG_MAPPING:
        hint = did_you_mean(str(model_type), CONFIG_MAPPING.keys())
        raise UserError(f"model.config.model_type: Transformers has no '{model_type}'.{hint}")
    config_class = CONFIG_MAPPING[model_type]
    known = [field.name for field in dataclasses.fields(config_class)]
    known += [*config_class.attribute_map, *config_class.attribute_map.values(), *_RELEASED_CONFIG_KEYS]
    for key in settings:
        if key not in known:
            raise UserError(f"Unknown key 'model.config.{key}'.{did_you_mean(key, known)}")
    from_tokenizer = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": end_of_turn_id(tokenizer),
        "pad_token_id": tokenizer.pad_token_id,
    }
    if model_type == KIMI_LINEAR and "num_attention_heads" in settings:
        settings.setdefault("num_key_value_heads", settings["num_attention_heads"])
    try:
        return config_class(**(from_tokenizer | settings))
    except (StrictDataclassError, ValueError, TypeError, IndexError) as error:
        raise UserError(f"model.config: {' '.join(str(error).split())}") from error
