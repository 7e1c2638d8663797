"""A loaded model: its parameters, the network that computes with them, and how it is saved."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import PreTrainedModel

from rlmath.errors import UserError
from rlmath.model.decoder import Decoder
from rlmath.model.experts import UNPACKED, count_routed, experts_in_a_layer, routed_experts
from rlmath.model.families import family_of
from rlmath.model.loading.adapters import add_adapter, load_adapter, take_off
from rlmath.model.loading.fingerprint import fingerprint
from rlmath.model.loading.manifest import Base, Manifest
from rlmath.model.loading.on_disk import OnDiskLoader
from rlmath.model.loading.packed_experts import ExpertLoader
from rlmath.model.loading.source import ModelSource, reading
from rlmath.model.loading.untrained import Untrained, untrained_parts
from rlmath.model.loading.weights import materialize, skeleton, stored_dtype
from rlmath.model.memory import POLICY_ALONE, Footprint, check_fits
from rlmath.model.network import Network, PaddedNetwork
from rlmath.model.sharding import Sharding, shares_in
from rlmath.parallel.grid import make_grid
from rlmath.parallel.saving import save_shares, saved_tensors
from rlmath.parallel.tensors import Share, gather_on_first, is_first
from rlmath.recipe.schema import LoraSpec, Precision


@dataclass(frozen=True)
class Policy:
    source: ModelSource
    stock: PreTrainedModel
    """The parameter tree of record. Its own forward pass is untouched, unless it is sharded."""
    network: Network
    adapter: PeftModel | None
    base_fingerprint: str
    sharding: Sharding | None = None
    untrained: Untrained | None = None

    def checkpoint_activations(self) -> None:
        """In the network, and in the copies that are made of it later."""
        self.network.checkpoint_activations()
        if self.sharding:
            self.sharding.outline.checkpoint_activations()

    def save(self, folder: Path) -> None:
        """Writes a folder that stock Transformers opens or, under LoRA, that stock PEFT does.

        Under FSDP2 every process must call it.
        """
        if self.adapter is not None:
            tensors = gather_on_first(self.adapter.state_dict(keep_vars=True))
            if is_first():
                self.adapter.save_pretrained(folder, state_dict=tensors, save_embedding_layers=False)
        elif self.sharding:
            self._save_shards(folder)
        elif is_first():
            # Converting back to the released names would give the dense layer a sparse one's.
            self.stock.save_pretrained(folder, save_original_format=False)
        if not is_first():
            return
        if self.untrained and self.adapter is None:
            self.untrained.save(folder)
        self.source.tokenizer.save_pretrained(folder)
        base = None if self.adapter is None else self._describe_base(folder)
        Manifest(**dict(self.source.prompt_format), base=base).write(folder)

    def restore(self, folder: Path) -> None:
        """Overwrites the trainable weights, in place, with those that `save` wrote."""
        manifest = Manifest.read(folder)
        with reading("weights", str(folder)):
            if self.adapter is None:
                # Tied weights have several names, of which one is saved.
                targets = self.stock.state_dict(keep_vars=True)
                shares, restored = shares_in(self.stock, targets.items()), set()
                for name, saved in saved_tensors(folder, "model"):
                    shares[name].fill(saved)
                    restored.add(id(targets[name]))
                missing = [name for name, p in self.stock.named_parameters() if id(p) not in restored]
            else:
                _check_base(folder, manifest, self.base_fingerprint)
                tensors = load_file(folder / "adapter_model.safetensors")
                set_peft_model_state_dict(self.adapter, tensors)
                expected = get_peft_model_state_dict(self.adapter, save_embedding_layers=False)
                missing = [name for name in expected if name not in tensors]
        if missing:
            raise UserError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")

    def _save_shards(self, folder: Path) -> None:
        """What `save_pretrained` would write of the whole model."""
        stock = self.stock
        if is_first():
            stock.config.dtype, stock.config.architectures = torch.float32, [type(stock).__name__]
            stock.config.save_pretrained(folder)
            stock.generation_config.save_pretrained(folder)
        tensors = [item for item in stock.state_dict().items() if item[0] not in stock.all_tied_weights_keys]
        save_shares(shares_in(stock, tensors), folder, "model")

    def _describe_base(self, folder: Path) -> Base:
        source = self.source
        base = partial(Base, experts=source.experts.name, fingerprint=self.base_fingerprint)
        if source.weights is None:
            return base(config=source.config.to_dict(), seed=source.seed)
        relative = (
            os.path.relpath(source.weights, folder.resolve()) if Path(source.weights).is_dir() else None
        )
        return base(path=source.weights, relative_path=relative, revision=source.revision)


def resolve_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    if precision == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return getattr(torch, precision)


def check_loadable(
    source: ModelSource,
    lora: LoraSpec | None,
    dtype: torch.dtype,
    device: torch.device,
    train: bool = True,
    footprint: Footprint = POLICY_ALONE,
) -> None:
    """Raises what `load_policy` would run into, without reading a weight."""
    model = checked_skeleton(source, lora)
    trained = model.num_parameters(only_trainable=True) if train else 0
    experts = source.experts if lora or not train else UNPACKED
    if device.type == "cuda":
        experts.check_card(torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device))
    routed = count_routed(model) if source.family else 0
    check_fits(model.num_parameters() - trained, trained, dtype, device, footprint, routed, experts)


def checked_skeleton(source: ModelSource, lora: LoraSpec | None) -> PreTrainedModel:
    """The shapes that `load_policy` would fill, or the error that it would meet on any device."""
    folder = Path(source.weights) if source.weights else None
    if folder and folder.is_dir() and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        raise UserError(
            f"{source.weights} has no weights. To draw some, train with model.random_weights=true."
        )
    model = skeleton(source.config)
    if source.family:
        for experts in routed_experts(model).values():
            source.experts.check_widths(experts)
    if lora is not None:
        with torch.device("meta"):
            add_adapter(model, lora)
    if lora is not None and source.adapter is not None:
        with reading("adapter", str(source.adapter)):
            saved = LoraConfig.from_pretrained(str(source.adapter))
        targets = set(saved.target_modules)
        if (saved.r, saved.lora_alpha, targets) != (lora.rank, lora.alpha, set(lora.targets or targets)):
            raise UserError(
                f"{source.adapter} holds an adapter of rank {saved.r} and alpha {saved.lora_alpha} on "
                f"{', '.join(sorted(saved.target_modules))}. To train it further, set model.lora to match."
            )
    return model


def load_policy(
    source: ModelSource, lora: LoraSpec | None, dtype: torch.dtype, device: torch.device, train: bool = True
) -> Policy:
    """Trainable weights are fp32, and frozen ones `dtype`."""
    trains_everything = train and lora is None
    if trains_everything:
        source = replace(source, experts=UNPACKED)
    stock = materialize(source, torch.float32 if trains_everything else dtype, device)
    return _make_policy(source, stock, lora, dtype, train)


def load_sharded_policy(
    source: ModelSource, lora: LoraSpec | None, dtype: torch.dtype, device: torch.device
) -> Policy:
    """Every process calls it. Each reads its own experts, and its own rows of the other trainable weights."""
    source = source if lora else replace(source, experts=UNPACKED)
    grid = make_grid(device, count := count_experts(source))
    experts = (
        ExpertLoader(source.experts, dtype if lora else torch.float32, device, grid.peers) if count else None
    )
    if lora is not None:
        stock = materialize(source, dtype, device, experts)
    elif source.weights is None:
        stock = materialize(source, torch.float32, device, experts)
    else:
        stock = materialize(source, stored_dtype(source), torch.device("cpu"), experts)
    return _make_policy(source, stock, lora, dtype, True, partial(Sharding, grid=grid, device=device))


def map_policy(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Policy:
    """A frozen policy whose routed experts stay on disk. On the CPU, its other weights are mapped files."""
    experts = (
        OnDiskLoader(source.experts, dtype, device) if source.weights and count_experts(source) else None
    )
    # An adapter is merged in `dtype`, and only our own layers cast the weights that they compute with.
    as_stored = source.family and not source.adapter
    stock = materialize(source, stored_dtype(source) if as_stored else dtype, device, experts)
    return _make_policy(source, stock, None, dtype, train=False)


def count_experts(source: ModelSource) -> int:
    """Those in a layer that our own layers run, or 0."""
    return experts_in_a_layer(skeleton(source.config)) if source.family else 0


def _make_policy(
    source: ModelSource,
    stock: PreTrainedModel,
    lora: LoraSpec | None,
    dtype: torch.dtype,
    train: bool,
    shard: Callable[[Network], Sharding] | None = None,
) -> Policy:
    # A saved model then stops where a rollout does.
    stock.generation_config.eos_token_id = sorted(source.stop_ids) or None
    base_fingerprint = fingerprint(stock)
    adapter, updates = None, {}
    if source.adapter is not None:
        _check_base(source.adapter, source.manifest, base_fingerprint)
        with reading("adapter", str(source.adapter)):
            adapter = load_adapter(stock, source.adapter)
        if train and lora is None:
            adapter, updates = None, take_off(adapter)
            stock.requires_grad_(True)
    elif lora is not None:
        torch.manual_seed(source.seed)
        adapter = add_adapter(stock, lora)
    if not train:
        stock.requires_grad_(False)
    network = make_network(stock, dtype)
    sharding = shard(network) if shard else None
    # Only now is each weight in fp32, in which a small update survives, and cut to this process's rows.
    for name, update in updates.items():
        Share.of(stock.get_parameter(name)).add(update())
    return Policy(source, stock, network, adapter, base_fingerprint, sharding, untrained_parts(source))


def make_network(stock: PreTrainedModel, dtype: torch.dtype) -> Network:
    family = family_of(stock.config)
    # Dropout would make the learner a different policy from the sampler.
    return Decoder(stock.eval(), family, dtype) if family else PaddedNetwork(stock.eval(), dtype)


def _check_base(folder: Path, manifest: Manifest | None, found: str) -> None:
    if manifest is None or manifest.base is None or manifest.base.fingerprint == found:
        return
    cause = (
        f"{manifest.base.path} has changed. Put the original back."
        if manifest.base.path
        else "its seed draws other weights here. Use the same kind of device, dtype and library versions."
    )
    raise UserError(f"The adapter in {folder} was trained on other base weights: {cause}")
