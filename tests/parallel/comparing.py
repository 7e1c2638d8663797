"""Compares what `observed_train` left of several ranks with what it left of one process."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.runs import metrics

# What a family keeps whole on each process. The last is the critic's.
SMALL = re.compile(r"norm\.weight|A_log|dt_bias|conv1d|mlp\.gate\.weight|^head\.")


def seen(folder, rank):
    return json.loads(Path(folder, f"rank-{rank}.json").read_text())


def ranks_of(folder):
    return range(len(list(Path(folder).glob("rank-*.json"))))


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def assert_same_metrics(folder, expected):
    for row, wanted in zip(metrics(folder, timings=False), metrics(expected, timings=False), strict=True):
        # Each process decodes its own share.
        row["decode_batch"] = wanted["decode_batch"] = 0
        assert row == pytest.approx(wanted, rel=1e-3, abs=1e-5), folder


def gradients(folder):
    """Put together from the ranks' rows. What each has whole must be the same on all, or they would drift."""
    parts = [
        (seen(folder, rank)["starts"], load_file(f"{folder}/gradients-{rank}")) for rank in ranks_of(folder)
    ]
    whole = {}
    for name, start in parts[0][0].items():
        if start is None:
            whole[name] = parts[0][1][name]
            assert all(torch.equal(own[name], whole[name]) for _, own in parts)
        else:
            whole[name] = torch.cat([own[name] for _, own in sorted(parts, key=lambda part: part[0][name])])
    return whole


def check_gradients(folder, alone):
    torch.testing.assert_close(gradients(folder), gradients(alone), rtol=1e-4, atol=1e-5)


def check_shares(folder, alone, shards, machines=1):
    ranks = [seen(folder, rank)["rows"] for rank in ranks_of(folder)]
    for part, tensors in seen(alone, 0)["rows"].items():
        for name, total in tensors.items():
            held = [rows[part][name] for rows in ranks]
            # Each machine has all the frozen experts.
            copies = machines if part == "experts" and name not in ranks[0]["policy"] else 1
            is_family = "stock." not in name and not any("stock." in other for other in tensors)
            if not shards or (is_family and SMALL.search(name)):
                assert set(held) == {total}, (folder, part, name)
            else:
                assert sum(held) == copies * total, (folder, part, name)
                assert max(held) == -(-copies * total // len(held)), (folder, part, name)
