"""`rlmath export`: a checkpoint as one merged model, which is read and written a part at a time."""

import gc
import json
from pathlib import Path

import torch

from rlmath.data.sources import load_problems
from rlmath.errors import UserError
from rlmath.model.batch import Batch, Demonstration
from rlmath.model.experts import INT4_EXPERTS, routed_experts, stack_sizes
from rlmath.model.families import family_named
from rlmath.model.loading.manifest import Manifest
from rlmath.model.loading.released import write_released
from rlmath.model.loading.source import ModelSource, resolve_model
from rlmath.model.memory import free_memory
from rlmath.model.policy import checked_skeleton, map_policy
from rlmath.parallel.saving import SHARD_BYTES
from rlmath.prompting.chat import encode_texts
from rlmath.prompting.tasks import make_tasks
from rlmath.prompting.tokenizer import export_tokenizer
from rlmath.recipe.schema import ModelSpec
from rlmath.storage.atomic import atomic_folder

PROBE_PROBLEMS = 16


@torch.no_grad()
def export(checkpoint: str, folder: Path, int4: bool = False) -> str:
    """Returns what to print. The routed experts are written in bf16, or else in 4 bits."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Name a new or empty folder.")
    source = resolve_model(ModelSpec(path=checkpoint))
    caveat = ""
    if int4 and source.experts != INT4_EXPERTS:
        source = source.with_experts("int4")
        caveat = " That leaves out rounding the experts to 4 bits, which was done first."
    if layout := source.layout:
        # It refuses a model that the layout cannot describe.
        layout.config(source.config.get_text_config())
    # The dtype that the weights were stored in, so that they are rounded once at most.
    dtype = torch.bfloat16 if source.config.get_text_config().dtype == torch.bfloat16 else torch.float32
    device = _choose_device(source, dtype)
    policy, probe = map_policy(source, dtype, device), _probe(source, device)
    before = policy.network(probe).logprobs
    merged = policy.adapter.merge_and_unload() if policy.adapter else policy.stock

    # An empty folder may be the working directory or a mount point, so it is filled and not replaced.
    is_there = folder.exists()
    staged = folder / ".export" if is_there else folder.resolve()
    with atomic_folder(staged) as partial:
        if layout:
            write_released(merged, layout, partial, int4, policy.untrained)
        else:
            merged.save_pretrained(partial, max_shard_size=SHARD_BYTES)
        if family_named(source.config.model_type):
            _add_older_rotary_keys(partial / "config.json")
        if policy.untrained:
            policy.untrained.copy_processors(partial)
        export_tokenizer(source.tokenizer, partial)
        Manifest(**dict(source.prompt_format)).write(partial)
        del policy, merged
        # What was written is read back, since rounding the weights in place would copy them all.
        gc.collect()
        written = map_policy(resolve_model(ModelSpec(path=str(partial))), dtype, device)
        error = (written.network(probe).logprobs - before).abs()
    if is_there:
        for path in staged.iterdir():
            path.rename(folder / path.name)
        staged.rmdir()
    return (
        f"Merging and rounding moved log-probs by {error.mean():.2g} on average and {error.max():.2g} "
        f"at most, over {len(error)} tokens of answers to sums.{caveat}\nThe model is in {folder}"
    )


def _add_older_rotary_keys(file: Path) -> None:
    """Transformers 4, which converters pin, would ignore `rope_parameters` and use its defaults."""
    settings = json.loads(file.read_bytes())
    scaling = dict(settings.get("rope_parameters") or {})
    if "rope_theta" in scaling and not settings.get("rope_scaling"):
        settings["rope_theta"] = scaling.pop("rope_theta")
        if scaling.get("rope_type", "default") != "default":
            settings["rope_scaling"] = scaling
        file.write_text(json.dumps(settings, indent=2, sort_keys=True))


def _choose_device(source: ModelSource, dtype: torch.dtype) -> torch.device:
    """A GPU if it can compute with the experts, and hold the other weights beside two layers of them."""
    model, gpu = checked_skeleton(source, None), torch.device("cuda")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < source.experts.least_capability:
        return torch.device("cpu")
    layers = [sum(stack_sizes(experts)) for experts in routed_experts(model).values() if source.family]
    held = model.num_parameters() - sum(layers[2:])
    return gpu if held * dtype.itemsize < free_memory(gpu) else torch.device("cpu")


def _probe(source: ModelSource, device: torch.device) -> Batch:
    problems = load_problems("arithmetic_test", "test")[:PROBE_PROBLEMS]
    tasks = make_tasks(problems, source.tokenizer, source.prompt_format)
    replies = encode_texts(source.tokenizer, [f"\\boxed{{{problem.answer}}}" for problem in problems])
    return Batch.pack(
        [Demonstration(task.tokens, reply) for task, reply in zip(tasks, replies, strict=True)], device
    )
