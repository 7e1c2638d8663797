import json
import shutil

import pytest

from rlmath.data.sources import load_problems
from rlmath.errors import UserError


@pytest.mark.parametrize(
    ("file", "count", "worked"),
    [
        ("benchmarks/math500.jsonl", 500, True),
        ("benchmarks/aime_2024.jsonl", 30, True),
        ("benchmarks/aime_2025.jsonl", 30, False),
        ("benchmarks/aime_2026.jsonl", 30, False),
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


def write(folder, name, text):
    (folder / name).write_text(text, encoding="utf-8")
    return str(folder / name)


def test_answers_stay_as_written(tmp_path):
    answers = ['"025"', "3.10", "0", "1" * 30, '"NA"']
    lines = "\n".join(f'{{"problem": "p", "answer": {answer}, "weight": 0.5}}' for answer in answers)
    table = "\ufeffProblem,Answer\r\n" + "".join(f"p,{answer}\r\n" for answer in answers)
    from_json, from_csv = (
        load_problems(write(tmp_path, *file), "train") for file in [("a.jsonl", lines), ("a.csv", table)]
    )
    assert [p.answer for p in from_json] == [p.answer for p in from_csv] == [a.strip('"') for a in answers]
    assert type(from_json[0].columns["weight"]) is float


@pytest.mark.parametrize(
    ("row", "answer", "worked_solution"),
    [
        ({"question": "p", "answer": "2*3=<<2*3=6>>6\n#### 6"}, "6", "2*3=6"),
        ({"problem": "p", "solution": "\\boxed{1}, so \\boxed{\\frac{1}{2}}"}, "\\frac{1}{2}", ...),
        ({"prompt": "p", "solution": "34", "reward_model": {"ground_truth": "34"}}, "34", None),
        ({"prompt": [{"role": "user", "content": "p"}], "solution": "Yes"}, "Yes", None),
    ],
)
def test_each_layout_gives_its_answer(row, answer, worked_solution, tmp_path):
    (problem,) = load_problems(write(tmp_path, "a.jsonl", json.dumps(row)), "train")
    assert (problem.text, problem.answer) == ("p", answer)
    assert problem.worked_solution == (row["solution"] if worked_solution is ... else worked_solution)


def test_a_prompt_with_its_own_instruction_gets_no_second_one(data_dir):
    for file, wanted in [("dapo_math_verl_500.parquet", False), ("deepmath_trl_300.jsonl", True)]:
        problem = load_problems(str(data_dir / "train" / file), "train")[0]
        assert problem.messages("Box it.")[-1]["content"].endswith("Box it.") == wanted


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"problem": "p", "answer": "1"}\n\n{oops', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"task": "p", "answer": "1"}', "needs a column named problem .* are task, answer"),
        ("a.jsonl", "", "no row with both"),
        ("a.json", "[1]", "row 1: expected an object"),
        ("a.csv", "problem,answer\np,1,000\n", "line 2: more cells"),
        ("a.parquet", "text", "Cannot read"),
        ("a.xlsx", "", "Cannot tell the format"),
    ],
)
def test_a_broken_file_is_explained(name, text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_problems(write(tmp_path, name, text), "train")


def test_held_out_sums_are_unseen_in_either_order():
    train, test = (load_problems(name, "train") for name in ("arithmetic", "arithmetic_test"))
    seen, held_out = ({frozenset(p.text[:-1].split("+")) for p in problems} for problems in (train, test))
    assert len(train) + len(test) == 90 * 90 and len(test) > 500
    assert not seen & held_out
    assert all(sum(map(int, p.text[:-1].split("+"))) == int(p.answer) for p in train + test)
