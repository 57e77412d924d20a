"""Stores pass outcomes beside Inductor's cache, for graphs that are later loaded from it."""

import json
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

from vllm_weft.compat.inductor import cache_dir, write_atomic
from vllm_weft.log import logger
from vllm_weft.report.records import Outcome


def _get_path(key: str) -> Path:
    return Path(cache_dir(), "weft", f"{key}.json")


def _compute_checksum(record: Any) -> int:
    return zlib.crc32(json.dumps(record, default=vars).encode())


def save(key: str, record: Any) -> None:
    """Write the record atomically. A failed write costs only a later cache miss."""
    text = json.dumps({"crc32": _compute_checksum(record), "record": record}, default=vars)
    try:
        write_atomic(str(_get_path(key)), text, make_dirs=True)
    except OSError as error:
        logger.warning("vllm-weft cannot write the report record %s: %s", _get_path(key), error)


def load(key: str) -> Any:
    """The record, or None if its file is missing, unreadable or corrupt."""
    try:
        entry = json.loads(_get_path(key).read_bytes())
        return entry["record"] if entry["crc32"] == _compute_checksum(entry["record"]) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def load_outcomes(key: str) -> dict[str, Outcome] | None:
    if (record := load(key)) is None:
        return None
    return {
        name: Outcome(fields.pop("rewrites"), **{k: Counter(v) for k, v in fields.items()})
        for name, fields in record.items()
    }
