"""Tokenizers: a checkpoint's own, or a built-in one that needs no download."""

import json
import os
import re
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from rlmath.data.readers.text import open_text
from rlmath.errors import UserError, first_line
from rlmath.storage.hub import is_hub_id

_BYTE_CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% if message.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def load_tokenizer(
    path: str, revision: str | None = None, config: PreTrainedConfig | None = None
) -> PreTrainedTokenizerBase:
    """Without the model's `config`, Transformers reads that too."""
    # Transformers finds this file by listing the repository, which it cannot do without the hub.
    cached = is_hub_id(path) and try_to_load_from_cache(path, "tiktoken.model", revision=revision)
    options: dict[str, object] = {"vocab_file": cached} if isinstance(cached, str) else {}
    # For some architectures Transformers overrules the saved class, which in our own folders is right.
    options["config"] = PreTrainedConfig() if Path(path, "rlmath.json").is_file() else config
    tokenizer = AutoTokenizer.from_pretrained(path, revision=revision, trust_remote_code=False, **options)
    # A saved copy would otherwise point at code that is not saved with it.
    tokenizer.init_kwargs.pop("auto_map", None)
    return tokenizer


def set_chat_template(tokenizer: PreTrainedTokenizerBase, setting: str) -> None:
    """`setting` is a Jinja file, or `none`."""
    if setting.lower() == "none":
        tokenizer.chat_template = None
        return
    # Path.is_file raises for a name that is too long, as a pasted template is.
    if not os.path.isfile(file := Path(setting).expanduser()):  # noqa: PTH113
        raise UserError(f"model.chat_template: {setting!r:.100} is not a file. Name a Jinja file, or none.")
    with open_text(file) as text:
        tokenizer.chat_template = text.read()
    turn = {"role": "user", "content": "rlmath-message"}
    try:
        prompt = tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
    except Exception as error:  # A template can raise anything.
        raise UserError(f"model.chat_template: {setting} fails as Jinja: {first_line(error)}") from error
    if turn["content"] not in prompt:
        raise UserError(f"model.chat_template: {setting} leaves out the content of the user's message.")


def token_bytes(tokenizer: PreTrainedTokenizerBase) -> dict[int, bytes]:
    """What each token adds to a text, which may be a part of a character."""
    alphabet = {letter: byte for byte, letter in bytes_to_unicode().items()}

    def spell(token: str) -> bytes:
        # After another token, since SentencePiece drops the space that starts a text.
        text = tokenizer.convert_tokens_to_string(["a", token])[1:]
        if "\ufffd" in text and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        if "\ufffd" in text and set(token) <= alphabet.keys():
            return bytes(map(alphabet.__getitem__, token))
        return text.encode()

    return {index: spell(token) for token, index in tokenizer.get_vocab().items()}


def export_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Saves it under names that Transformers 4.57 knows as well as 5 does, since converters pin the older."""
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    config = json.loads(file.read_bytes())
    if config["tokenizer_class"] == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    file.write_text(json.dumps(config, indent=2) + "\n")


def byte_tokenizer() -> PreTrainedTokenizerBase:
    """One token a byte, and one for the opening of a box."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(["\\boxed{"])
    backend.add_special_tokens(["<|system|>", "<|user|>", "<|assistant|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|pad|>", chat_template=_BYTE_CHAT_TEMPLATE
    )
