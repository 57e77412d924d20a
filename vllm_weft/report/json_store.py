"""JSON files with a checksum, for caches: a damaged file is a cache miss."""

import json
import zlib
from pathlib import Path
from typing import Any

from vllm_weft.compat.inductor import write_atomic
from vllm_weft.log import logger


def _compute_checksum(record: Any) -> int:
    return zlib.crc32(json.dumps(record, default=vars).encode())


def write_text(path: Path, text: str) -> None:
    """Write atomically. A failed write costs only a later cache miss."""
    try:
        write_atomic(str(path), text, make_dirs=True)
    except OSError as error:
        logger.warning("vllm-weft cannot write %s: %s", path, error)


def save_record(path: Path, record: Any) -> None:
    entry = {"crc32": _compute_checksum(record), "record": record}
    write_text(path, json.dumps(entry, default=vars))


def load_record(path: Path) -> Any:
    """The record, or None if its file is missing, unreadable or corrupt."""
    try:
        entry = json.loads(path.read_bytes())
        return entry["record"] if entry["crc32"] == _compute_checksum(entry["record"]) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
