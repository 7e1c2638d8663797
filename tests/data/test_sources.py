import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest

from rlmath.data.sources import load_problems, source_name
from rlmath.data.spec import SourceSpec
from rlmath.errors import UserError


@pytest.mark.parametrize(
    ("file", "count", "worked"),
    [
        ("benchmarks/math500.jsonl", 500, True),
        ("benchmarks/aime_2024.jsonl", 30, True),
        ("benchmarks/aime_2025.jsonl", 30, False),
        ("benchmarks/aime_2026.jsonl", 30, False),
        ("benchmarks/amc_2023.jsonl", 40, False),
        ("benchmarks/hmmt_feb_2025.jsonl", 30, False),
        ("benchmarks/gsm8k_test.jsonl", 1319, True),
        ("train/deepscaler_verl_500.parquet", 499, False),
        ("train/gsm8k_train_2000.jsonl", 2000, True),
        ("train/math_train.jsonl", 7470, False),
        ("train/dapo_math_verl_500.parquet", 500, False),
        ("train/deepscaler_aime_300.json", 300, True),
        ("train/deepmath_trl_300.jsonl", 300, False),
    ],
)
def test_the_public_layouts_load(file, count, worked, data_dir):
    problems = load_problems(str(data_dir / file), "train")
    assert len(problems) == count
    assert (problems[0].worked_solution is not None) == worked
    assert not any("####" in problem.answer or "\\boxed" in problem.answer for problem in problems)


@pytest.mark.parametrize(
    ("name", "repository", "split"),
    [
        ("math500", "HuggingFaceH4/MATH-500", "test"),
        ("aime_2024", "HuggingFaceH4/aime_2024", "train"),
        ("aime_2025", "MathArena/aime_2025", "train"),
        ("aime_2026", "MathArena/aime_2026", "train"),
        ("amc_2023", "math-ai/amc23", "test"),
        ("hmmt_feb_2025", "MathArena/hmmt_feb_2025", "train"),
    ],
)
def test_benchmarks_load_by_name_from_a_repository_of_the_hub_s_layout(
    name, repository, split, data_dir, tmp_path, monkeypatch
):
    # `datasets` reads a folder at a hub id's relative path as it would read that repository.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / repository).mkdir(parents=True)
    file = shutil.copy(data_dir / f"benchmarks/{name}.jsonl", tmp_path / repository / f"{split}.jsonl")
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    loaded = [(problem.text, problem.answer) for problem in load_problems(name, "test")]
    assert loaded == [(row["problem"].strip(), str(row["answer"])) for row in rows]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Makes a repository from {config: {split: answer}}, with one row to a split."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")

    def make(repository, configs):
        folder = tmp_path / repository
        folder.mkdir(parents=True)
        card = []
        for config, splits in configs.items():
            files = [{"split": split, "path": f"{config}-{split}.jsonl"} for split in splits]
            card.append({"config_name": config, "data_files": files})
            for file, answer in zip(files, splits.values(), strict=True):
                (folder / file["path"]).write_text(json.dumps({"question": "p", "answer": answer}))
        (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(card)}\n---\n")

    return make


def answers(source, purpose="test", **settings):
    return [problem.answer for problem in load_problems(SourceSpec(source=source, **settings), purpose)]


def test_a_config_and_a_split_are_asked_for_and_can_be_named(hub):
    hub("us/sets", {"one": {"train": "1", "dev": "2"}, "two": {"extra": "3"}})
    assert answers("us/sets", "train", config="one") == ["1"]
    assert answers("us/sets", config="one", split="dev") == ["2"]
    assert answers("us/sets", config="two") == ["3"]
    for config in (None, "three"):
        with pytest.raises(UserError, match="has the configs one, two"):
            answers("us/sets", config=config)
    with pytest.raises(UserError, match="no 'test' split, only train, dev"):
        answers("us/sets", config="one")


def test_gsm8k_needs_no_config(hub):
    hub("openai/gsm8k", {"main": {"train": "#### 1", "test": "#### 2"}, "socratic": {"test": "#### 3"}})
    assert answers("gsm8k") == answers("openai/gsm8k") == ["2"]
    assert answers("gsm8k_train") == answers("gsm8k", split="train") == ["1"]


@pytest.mark.parametrize("file", ["test.csv", "test.jsonl", "test.parquet"])
def test_a_repository_s_answers_stay_as_written(file, hub):
    golds = ["025", "3.10", "NA", "1" * 30]
    cells = ['"025"', "3.10", '"NA"', "1" * 30]
    path = Path("us/sets", file)
    path.parent.mkdir(parents=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({"problem": ["p"] * 4, "answer": golds}), path)
    elif path.suffix == ".csv":
        path.write_text("problem,answer\n" + "".join(f"p,{gold}\n" for gold in golds))
    else:
        path.write_text("".join(f'{{"problem": "p", "answer": {cell}}}\n' for cell in cells))
    assert answers("us/sets") == golds


def test_a_folder_with_no_data_is_explained(hub):
    Path("json").mkdir()
    with pytest.raises(UserError, match=r"Cannot load the data set .*json: .*data files"):
        answers("json")


def test_only_the_hub_has_splits():
    with pytest.raises(UserError, match="no config or split"):
        answers("arithmetic", split="test")


def test_two_parts_of_one_set_have_different_names():
    assert source_name("some/folder/mine.JSONL") == "mine"
    assert source_name(SourceSpec(source="us/sets", config="one", split="dev")) == "sets-one-dev"


def test_a_benchmark_keeps_its_repeats(write):
    assert answers(write("a.csv", "problem,answer\np,1\np,1\np,2")) == ["1", "1", "2"]


def test_held_out_sums_are_unseen_in_either_order():
    train, test = (load_problems(name, "train") for name in ("arithmetic", "arithmetic_test"))
    seen, held_out = ({frozenset(p.text[:-1].split("+")) for p in problems} for problems in (train, test))
    assert len(train) + len(test) == 90 * 90 and len(test) > 500
    assert not seen & held_out
    assert all(sum(map(int, p.text[:-1].split("+"))) == int(p.answer) for p in train + test)
