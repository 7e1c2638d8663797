"""Rows from JSON Lines, JSON, Parquet, CSV and TSV files, with numbers kept as they were written."""

import csv
import io
import json
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from rlmath.errors import UserError, first_line

Row = dict[str, Any]
SUFFIXES = (".jsonl", ".json", ".parquet", ".csv", ".tsv")


def read_rows(path: Path) -> list[Row]:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"Cannot tell the format of {path}. Its name must end in {', '.join(SUFFIXES)}.")
    try:
        if suffix == ".parquet":
            return pyarrow.parquet.read_table(path).to_pylist()
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from error
    if suffix in (".csv", ".tsv"):
        return _read_table(path, text, "," if suffix == ".csv" else "\t")
    if text.lstrip().startswith("["):
        rows = _parse_json(path, text, 1)
    else:
        lines = enumerate(text.split("\n"), start=1)
        rows = [_parse_json(path, line, number) for number, line in lines if line.strip()]
    for index, row in enumerate(rows):
        if not isinstance(row, dict):
            raise UserError(f"{path}, row {index + 1}: expected an object with a problem and an answer.")
    return rows


def _parse_json(path: Path, text: str, first_line_number: int) -> Any:
    try:
        return json.loads(text, parse_float=Decimal)
    except json.JSONDecodeError as error:
        line = first_line_number + error.lineno - 1
        raise UserError(f"{path}, line {line}: not valid JSON ({error.msg}).") from error


def _read_table(path: Path, text: str, delimiter: str) -> list[Row]:
    reader = csv.DictReader(io.StringIO(text), delimiter=delimiter)
    rows = []
    try:
        for row in reader:
            if None in row:
                raise csv.Error("more cells than the header has; quote a cell that holds the separator")
            rows.append(row)
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}.") from error
    return rows
