"""Everything about a model that can be known, and checked, before its weights load."""

import dataclasses
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file

from rlmath.errors import UserError
from rlmath.model.experts import FORMATS, INT4_EXPERTS, UNPACKED
from rlmath.model.experts.format import ExpertFormat
from rlmath.model.families import FAMILIES, Family, family_named, family_of
from rlmath.model.families.layout import ReleaseLayout
from rlmath.model.loading.compressed import check_scheme
from rlmath.model.loading.configs import build_config, check_config, family_config
from rlmath.model.loading.manifest import Base, Manifest
from rlmath.prompting.chat import end_of_turn_id
from rlmath.prompting.format import DEFAULT_FORMAT, PromptFormat
from rlmath.prompting.tokenizer import byte_tokenizer, load_tokenizer, set_chat_template
from rlmath.recipe.schema import ExpertsChoice, ModelSpec
from rlmath.storage.hub import explain_load_failure, is_hub_id

logger = logging.getLogger(__name__)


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
    experts: ExpertFormat = UNPACKED
    saved_experts: ExpertFormat = UNPACKED
    """As they are in `weights`."""
    prompt_format: PromptFormat = DEFAULT_FORMAT
    """The one that the model was trained with, if rlmath saved it, until a run gives it its own."""

    @property
    def family(self) -> Family | None:
        return family_of(self.config)

    @property
    def layout(self) -> ReleaseLayout | None:
        """Its makers', also where it samples through `generate()`, unless Transformers has it quantized."""
        family = family_named(self.config.model_type)
        return family.layout if family and not getattr(self.config, "quantization_config", None) else None

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def prompted_with(self, prompt_format: PromptFormat) -> "ModelSource":
        return dataclasses.replace(self, prompt_format=prompt_format)

    def with_experts(self, choice: ExpertsChoice) -> "ModelSource":
        if choice == "auto":
            return self
        if FORMATS[choice].is_packed and not (self.family and self.family.has_experts):
            titles = ", ".join(family.title for family in FAMILIES if family.has_experts)
            raise UserError(
                f"{choice} experts are for {titles}, and this {self.config.model_type} model has none "
                "that the engine runs."
            )
        return dataclasses.replace(self, experts=FORMATS[choice])


def resolve_model(spec: ModelSpec, seed: int = 0) -> ModelSource:
    source = _resolve(spec, seed)
    if source.manifest:
        source = source.prompted_with(source.manifest.prompt_format)
    # Unless told otherwise, an adapter keeps the weights that it was trained on.
    if source.manifest and source.manifest.base:
        source = source.with_experts(source.manifest.base.experts)
    return source.with_experts(spec.experts)


def _resolve(spec: ModelSpec, seed: int) -> ModelSource:
    if spec.path is None:
        tokenizer = _choose_tokenizer(spec, None, None)
        return _source(build_config(spec.config or {}, tokenizer), tokenizer, None, None, seed)

    path = _locate(spec.path)
    manifest = Manifest.read(Path(path))
    if manifest is not None and manifest.base is not None:
        source = _resolve_base(manifest.base, Path(path), _choose_tokenizer(spec, path, None))
        source = dataclasses.replace(source, adapter=Path(path), manifest=manifest)
    else:
        config, revision = _read_config(path, spec.revision)
        source = _source(config, _choose_tokenizer(spec, path, revision), path, revision, seed)
        source = dataclasses.replace(source, manifest=manifest)
    if spec.config is not None:
        logger.warning("model.path is set, so model.config is not used.")
    if spec.random_weights:
        return dataclasses.replace(source, weights=None, seed=seed, adapter=None, manifest=None)
    return source


def _choose_tokenizer(spec: ModelSpec, path: str | None, revision: str | None) -> PreTrainedTokenizerBase:
    if path is None:
        tokenizer = _read_tokenizer(spec.tokenizer, None) if spec.tokenizer else byte_tokenizer()
    else:
        tokenizer = _own_or_named_tokenizer(path, revision, spec.tokenizer)
    if spec.chat_template is not None:
        set_chat_template(tokenizer, spec.chat_template)
    return tokenizer


def _own_or_named_tokenizer(path: str, revision: str | None, named: str | None) -> PreTrainedTokenizerBase:
    if named is None:
        return _read_tokenizer(path, revision)
    tokenizer = _read_tokenizer(named, None)
    has_its_own = find_file(path, "tokenizer_config.json", revision)
    if has_its_own and _read_tokenizer(path, revision).get_vocab() != tokenizer.get_vocab():
        raise UserError(
            f"{path} has another vocabulary than {named}. Set model.tokenizer=null to use its own."
        )
    return tokenizer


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
    if max(tokenizer.get_vocab().values()) >= text_config.vocab_size:
        raise UserError(
            f"The tokenizer has {len(tokenizer):,} tokens and the model only {text_config.vocab_size:,}. "
            "Set model.tokenizer to the model's own."
        )
    # It names code files that are not saved along with the config.
    vars(config).pop("auto_map", None)
    saved = _take_expert_format(config, weights) if weights else UNPACKED
    check_config(config)

    ends = [tokenizer.eos_token_id, end_of_turn_id(tokenizer), getattr(text_config, "eos_token_id", None)]
    if weights and find_file(weights, "generation_config.json", revision):
        ends.append(GenerationConfig.from_pretrained(weights, revision=revision).eos_token_id)
    stop_ids = {
        token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])
    }
    return ModelSource(
        config, tokenizer, frozenset(stop_ids), weights, revision, seed, experts=saved, saved_experts=saved
    )


def _take_expert_format(config: PreTrainedConfig, weights: str) -> ExpertFormat:
    family, scheme = family_named(config.model_type), getattr(config, "quantization_config", None)
    with reading("config", weights):
        if not (family and scheme and family.reads_packed(scheme)):
            return UNPACKED
        check_scheme(scheme, weights)
    # Transformers must not act on it, nor save it with weights that are no longer packed.
    del config.quantization_config
    if family_of(config):
        return INT4_EXPERTS
    config.quantization_config = scheme
    return UNPACKED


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


def find_file(path: str, file: str, revision: str | None) -> str | None:
    return cached_file(path, file, revision=revision, _raise_exceptions_for_missing_entries=False)


def weight_files(path: str, revision: str | None = None) -> list[str]:
    """The safetensors files that Transformers would read. A folder may hold other versions beside them."""
    if whole := find_file(path, "model.safetensors", revision):
        return [whole]
    index = find_file(path, "model.safetensors.index.json", revision)
    names = json.loads(Path(index).read_bytes())["weight_map"].values() if index else ()
    return [file for name in sorted(set(names)) if (file := find_file(path, name, revision))]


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
        raise UserError(f"Cannot load the {what} of {path}: {explain_load_failure(path, error)}") from error


def _read_config(path: str, revision: str | None) -> tuple[PreTrainedConfig, str | None]:
    """Also pins a hub model to the commit that was read."""
    with reading("config", path):
        file = _require(path, "config.json", revision)
        revision = None if Path(path).is_dir() else Path(file).parent.name
        if config := family_config(path, revision):
            return config, revision
        return AutoConfig.from_pretrained(path, revision=revision, trust_remote_code=False), revision


def _read_tokenizer(path: str, revision: str | None) -> PreTrainedTokenizerBase:
    path = _locate(path)
    with reading("tokenizer", path):
        # Without its files, Transformers builds an empty tokenizer and says nothing.
        if not Path(path, "tokenizer.json").is_file():
            _require(path, "tokenizer_config.json", revision)
        config = family_config(path, revision) if find_file(path, "config.json", revision) else None
        tokenizer = load_tokenizer(path, revision, config)
    for family in FAMILIES:
        family.repair_tokenizer(tokenizer)
    return tokenizer
