"""The benchmarks' own arithmetic, at a size whose timings mean nothing."""

import sys

import numpy as np
import pytest
import torch

from benchmarks import decoding, learning, long_tail, one_rank, parity, profiles, steps, stock, streaming
from benchmarks.setup import Setup
from rlmath.kernels.kda_chunk import l2_normalize
from rlmath.rollout.interface import Request
from rlmath.rollout.sampler import Sampler
from tests.helpers import needs_triton

TINY = Setup(tiny=True)


def test_the_floor_grows_by_the_latents_that_a_longer_context_adds(monkeypatch):
    network, time_step = decoding.engine_view(TINY.load()), decoding.time_step
    monkeypatch.setattr(decoding, "time_step", lambda *args: time_step(*args)._replace(experts_used=0.5))
    short, long = (
        decoding.compare_with_floor(network, 3, context, 1000)["floor_ms"] for context in (10, 110)
    )
    # One MLA layer, with a latent of 16 and a shared key of 64, in bf16.
    assert long - short == pytest.approx(3 * 100 * (16 + 64) * 2)


def test_the_decode_part_reaches_its_largest_batch_with_even_and_skewed_routing():
    rows = list(decoding.against_the_floor(Setup(tiny=True, experts="int4")))
    assert {row["routing"] for row in rows if row["batch"] == TINY.size(1024)} == {"even", "skewed"}


def test_skewed_routers_give_half_of_the_work_to_a_tenth_of_the_experts():
    network = decoding.engine_view(TINY.load(num_experts=60, num_experts_per_token=4))
    decoding.skew_routers(network)
    assert decoding.time_step(network, 64, 4).share_of_busiest_tenth == pytest.approx(0.5, abs=0.06)


def test_the_long_tail_s_rollouts_have_their_scripted_lengths(monkeypatch):
    results, sample = [], Sampler.sample
    monkeypatch.setattr(Sampler, "sample", lambda *args: (results.append(sample(*args)), results[-1])[1])
    lengths = np.array([[1, 7], [4, 2]])
    long_tail._tokens_per_second(TINY.load(), TINY.requests(2, 2), lengths, limit=9)
    assert [[len(rollout.tokens) for rollout in group] for group in results[0]] == lengths.tolist()


@pytest.mark.parametrize("experts", ["bf16", "int4"])
def test_parity_measures_an_update_that_is_larger_than_rounding(experts):
    (row,) = parity.run(Setup(tiny=True, experts=experts))
    assert 0 < 10 * row["engine_error"] < row["moved_by_update"]
    assert 0 < 10 * row["stock_error"] < row["moved_by_update"]


def test_a_timed_update_learns_from_every_token_that_it_counts():
    network, scored = TINY.load().network, []
    network.register_forward_hook(lambda _, inputs, scores: scored.append(len(scores.logprobs)))
    assert learning.make_update(network, [6] * 4, 12)()["grad_norm"] > 0
    assert scored == [12, 12]


def test_a_profile_counts_each_launch_once():
    launches = [("_project_kernel", 3.0), ("cutlass_grouped_gemm", 1.0), ("nvjet_tst", 2.0), ("_kernel", 6.0)]
    expected = {"launches": 2, "our_elementwise_ms": 3, "experts_ms": 2, "dense_products_ms": 1}
    assert profiles.by_kind(launches, repeats=2) == expected


def test_a_timed_step_samples_to_the_limit_and_includes_its_update():
    (row,) = steps.ours(TINY)
    assert row["longest"] == TINY.size(steps.TOKENS)
    assert row["step_s"] > row["rollouts_s"] + row["update_s"]


@needs_triton
def test_the_baseline_computes_the_same_with_its_decays_repeated_for_each_channel(monkeypatch):
    from fla.ops.kda.naive import naive_recurrent_kda

    def chunk_kda(q, k, *others, use_qk_l2norm_in_kernel, **options):
        assert use_qk_l2norm_in_kernel
        return naive_recurrent_kda(l2_normalize(q), l2_normalize(k), *others, **options)

    model = Setup(tiny=True, shape="qwen3.5-35b").load(lora=None, initializer_range=0.3).stock.float()
    tokens = torch.arange(18).view(2, 9)
    expected = model(tokens).logits
    monkeypatch.setattr("fla.ops.kda.chunk_kda", chunk_kda)
    monkeypatch.setattr(sys.modules[model.__module__], stock.GATED_DELTA_RULE, stock.gated_delta_rule_as_kda)
    found = model(tokens).logits
    assert not torch.equal(found, expected)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("lengths", "mean"), [(streaming.SHORT, 1050), (streaming.LONG, 4200)])
def test_the_drawn_lengths_have_the_documented_mean_and_share_at_the_cap(lengths, mean):
    drawn = np.array([lengths.draw(Request([0], 8, (seed,))) for seed in range(4000)])
    assert drawn.mean() == pytest.approx(mean, rel=0.03)
    assert (drawn == lengths.cap).mean() == pytest.approx(0.12, abs=0.015)


def test_the_streaming_benchmark_keeps_more_in_flight_than_one_step_has():
    (streamed,), (waiting,) = streaming.long(TINY), streaming.long_without_lag(TINY)
    assert waiting["decode_batch"] < TINY.size(steps.PROMPTS) * steps.SAMPLES < streamed["decode_batch"]
    assert waiting["lag_max"] == 0 < streamed["lag_max"] <= streamed["max_lag"]


def test_one_rank_of_many_learns_from_rollouts_at_the_limit_with_the_others_stood_in_for(monkeypatch):
    # As at the released shape, weights are drawn a stack at a time.
    monkeypatch.setattr("rlmath.model.loading.weights.PORTABLE_PARAMETERS", 0)
    first, second, *decoding_rows = one_rank.full_of_16(TINY)
    assert first["longest"] == TINY.size(8192) and 0 < second["grad_norm"] < 10
    assert len(decoding_rows) == 3
