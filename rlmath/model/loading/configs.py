"""Builds a model config from a recipe or a checkpoint, and checks that our layers can run it."""

import dataclasses
import functools
import logging
from typing import Any, get_args

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from rlmath.errors import UserError, did_you_mean
from rlmath.model.families import DEFAULT_MODEL_TYPE, family_named, unimplemented_in
from rlmath.prompting.chat import end_of_turn_id

logger = logging.getLogger(__name__)


def build_config(settings: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> PreTrainedConfig:
    settings = dict(settings)
    model_type = settings.pop("model_type", DEFAULT_MODEL_TYPE)
    if model_type not in CONFIG_MAPPING:
        hint = did_you_mean(str(model_type), CONFIG_MAPPING.keys())
        raise UserError(f"model.config.model_type: Transformers has no '{model_type}'.{hint}")
    config_class, family = CONFIG_MAPPING[model_type], family_named(model_type)
    extra_keys = family.extra_keys if family else {}
    known = [field.name for field in dataclasses.fields(config_class)]
    known += [*config_class.attribute_map, *config_class.attribute_map.values(), *extra_keys]
    for key in settings:
        if key not in known:
            raise UserError(f"Unknown key 'model.config.{key}'.{did_you_mean(key, known)}")
    synonyms = [*config_class.attribute_map.items()]
    synonyms += [(key, other) for key, others in extra_keys.items() for other in others]
    for key, other in synonyms:
        if key in settings and other in settings:
            raise UserError(f"model.config sets one thing as both '{key}' and '{other}'. Use one of them.")
    from_tokenizer = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": end_of_turn_id(tokenizer),
        "pad_token_id": tokenizer.pad_token_id,
    }
    defaults = family.default_settings(settings) if family else {}
    try:
        return config_class(**with_floats(from_tokenizer | defaults | settings, config_class))
    except (StrictDataclassError, ValueError, TypeError, IndexError, ArithmeticError) as error:
        raise UserError(f"model.config: {' '.join(str(error).split())}") from error


def family_config(path: str, revision: str | None) -> PreTrainedConfig | None:
    """None for a checkpoint of no family, which Transformers reads by itself."""
    settings, _ = PreTrainedConfig.get_config_dict(path, revision=revision)
    if not family_named(settings.get("model_type")):
        return None
    config_class = CONFIG_MAPPING[settings["model_type"]]
    return config_class.from_dict(with_floats(settings, config_class), name_or_path=path)


def with_floats(settings: dict[str, Any], config_class: Any) -> dict[str, Any]:
    """Transformers refuses a whole number for a float, and Ling's makers write one."""
    settings = dict(settings)
    for field in dataclasses.fields(config_class):
        kinds, value = get_args(field.type) or (field.type,), settings.get(field.name)
        if type(value) is int and float in kinds and int not in kinds:
            settings[field.name] = float(value)
        elif isinstance(value, dict) and dataclasses.is_dataclass(
            inner := config_class.sub_configs.get(field.name)
        ):
            settings[field.name] = with_floats(value, inner)
    return settings


def check_config(config: PreTrainedConfig) -> None:
    if family := family_named(config.model_type):
        for rule, holds in family.config_rules(config.get_text_config()).items():
            if not holds:
                raise UserError(f"In a {family.title} config, {rule}.")
    if options := unimplemented_in(config):
        announce_generate(", ".join(options))


@functools.cache
def announce_generate(option: str) -> None:
    logger.warning(f"The engine does not implement {option}, so this model samples through generate().")
