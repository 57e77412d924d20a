"""Stores pass outcomes beside Inductor's cache, for graphs that are later loaded from it."""

from collections import Counter
from pathlib import Path
from typing import Any

from vllm_weft.compat.inductor import cache_dir
from vllm_weft.report import json_store
from vllm_weft.report.records import Outcome


def _get_path(key: str) -> Path:
    return Path(cache_dir(), "weft", f"{key}.json")


def save_record(key: str, record: Any) -> None:
    json_store.save_record(_get_path(key), record)


def load_record(key: str) -> Any:
    return json_store.load_record(_get_path(key))


def load_outcomes(key: str) -> dict[str, Outcome] | None:
    if (record := load_record(key)) is None:
        return None
    return {
        name: Outcome(fields.pop("rewrites"), **{k: Counter(v) for k, v in fields.items()})
        for name, fields in record.items()
    }
