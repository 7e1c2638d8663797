"""The baseline: a step of stock TRL on the same model, prompts and reward as `steps.py` has."""

import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from torch import Tensor
from trl import GRPOConfig, GRPOTrainer

from benchmarks.setup import LORA, Row, Setup, stopwatch
from benchmarks.steps import PROMPTS, SAMPLES, TOKENS, even_tokens, problems
from rlmath.kernels.backend import use_fla
from rlmath.model.loading.adapters import default_targets
from rlmath.model.memory import GIB

GATED_DELTA_RULE = "torch_chunk_gated_delta_rule"


def run(setup: Setup) -> Iterator[Row]:
    """The first step, which compiles, is left out."""
    # TRL gets our kernel configurations for fla, without which it would tune for many minutes.
    use_fla(torch.empty(0, dtype=torch.bfloat16, device=setup.device))
    # cuDNN's attention plans anew for each length, which costs TRL's first steps over a minute.
    torch.backends.cuda.enable_cudnn_sdp(False)
    policy, generating, stepping = setup.load(lora=None), [], []
    targets = default_targets(policy.stock)
    modeling = sys.modules[type(policy.stock).__module__]
    if is_rerouted := hasattr(modeling, GATED_DELTA_RULE) and _fla_refuses_scalar_gates():
        setattr(modeling, GATED_DELTA_RULE, gated_delta_rule_as_kda)
    rollouts = setup.size(PROMPTS) * SAMPLES
    micro_batch = min(32, rollouts)

    class Timed(GRPOTrainer):
        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            with stopwatch() as elapsed:
                result = super()._generate(*args, **kwargs)
                generating.append(elapsed())
            return result

        def training_step(self, *args: Any, **kwargs: Any) -> Any:
            with stopwatch() as elapsed:
                loss = super().training_step(*args, **kwargs)
                stepping.append(elapsed())
            return loss

    with tempfile.TemporaryDirectory() as scratch:
        arguments = GRPOConfig(
            output_dir=scratch,
            max_steps=2,
            num_generations=SAMPLES,
            max_completion_length=setup.size(TOKENS),
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=rollouts // micro_batch,
            beta=0,
            bf16=True,
            use_cpu=setup.device.type == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        Timed(
            policy.stock,
            even_tokens,
            arguments,
            Dataset.from_dict({"prompt": problems(setup)}),
            processing_class=policy.source.tokenizer,
            peft_config=LoraConfig(
                r=LORA.rank, lora_alpha=LORA.alpha, target_modules=targets, task_type="CAUSAL_LM"
            ),
        ).train()
    yield {
        "rollouts_s": generating[-1],
        "step_s": sum(stepping[-arguments.gradient_accumulation_steps :]),
        "peak_gib": torch.cuda.max_memory_allocated() / GIB,
        "gated_delta_rule_as_kda": is_rerouted,
    }


def _fla_refuses_scalar_gates() -> bool:
    """In the backward pass, where this Triton would give wrong results."""
    from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_7_1

    return IS_NVIDIA_HOPPER and not TRITON_ABOVE_3_7_1


def gated_delta_rule_as_kda(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The same function, with a head's decay repeated for each channel. Plain torch would be far slower."""
    from fla.ops.kda import chunk_kda

    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], dim=2) for x in (query, key))
    used = {
        name: options[name] for name in ("initial_state", "output_final_state", "use_qk_l2norm_in_kernel")
    }
    return chunk_kda(query, key, value, g[..., None].expand(key.shape), beta, **used)
