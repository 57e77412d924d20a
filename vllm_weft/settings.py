"""Every VLLM_WEFT_* variable: its type, default and meaning."""

import difflib
import os
import re
from collections.abc import Callable
from configparser import ConfigParser
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

T = TypeVar("T")
PREFIX = "VLLM_WEFT_"
ALL: dict[str, "Setting[Any]"] = {}
_BOOLEAN_VALUES = "1, true, yes or on; 0, false, no or off"
# The modes of VLLM_WEFT_PLAN.
AUTO, REMEASURE, UNTIMED = "auto", "remeasure", "untimed"
# vLLM's own variable.
CPU_KV_CACHE_SPACE = "VLLM_CPU_KVCACHE_SPACE"
# NAME=value as Kubernetes sets it for a Service named vllm-weft or vllm-weft-*.
_SERVICE_LINK = re.compile(
    rf"{PREFIX}(\w+_)?(SERVICE_(HOST|PORT(_\w+)?)=|PORT=(tcp|udp|sctp)://"
    r"|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?=)"
)


class SettingError(ValueError):
    """An environment variable holds a value that it does not allow."""


@dataclass(frozen=True)
class Setting(Generic[T]):
    name: str
    default: T
    parse: Callable[[str], T]
    allowed: str
    meaning: str
    # Whether a change of value can change a compiled graph, and so must miss the compile cache.
    affects_graph: bool = True

    def __post_init__(self) -> None:
        ALL[self.name] = self

    @property
    def default_text(self) -> str:
        if isinstance(self.default, bool):
            return "on" if self.default else "off"
        return "unset" if self.default in (None, {}) else str(self.default)

    def get(self) -> T:
        """The variable's value; unset and blank both mean the default."""
        text = os.environ.get(self.name, "").strip()
        if not text:
            return self.default
        try:
            return self.parse(text)
        except ValueError as error:
            raise self.error(str(error)) from None

    def error(self, cause: str) -> SettingError:
        value = os.environ.get(self.name, "")
        return SettingError(f"{self.name}={value!r}: {cause}. Allowed: {self.allowed}.")


def get_service_links() -> set[str]:
    """The names of the variables with the prefix that Kubernetes has injected."""
    return {name for name, value in os.environ.items() if _SERVICE_LINK.match(f"{name}={value}")}


def get_cpu_kv_cache_bytes() -> int | None:
    """VLLM_CPU_KVCACHE_SPACE in bytes, or None if it is unset or blank."""
    if not (text := os.environ.get(CPU_KV_CACHE_SPACE, "").strip()):
        return None
    try:
        return _create_int_parser(0)(text) << 30
    except ValueError:
        raise SettingError(
            f"{CPU_KV_CACHE_SPACE}={text!r}: not an integer number of GiB. "
            "--kv-cache-memory-bytes takes other sizes, such as 512M."
        ) from None


def find_unknown_variables() -> dict[str, str]:
    """For each variable that has the prefix but is not a setting, the closest valid name."""
    known = ALL.keys() | get_service_links()
    unknown = (n for n in os.environ if n.upper().startswith(PREFIX) and n not in known)
    return {n: difflib.get_close_matches(n.upper(), ALL, n=1, cutoff=0)[0] for n in unknown}


def validate() -> None:
    """Raise for the first variable with a bad value or an unknown name."""
    for setting in ALL.values():
        setting.get()
    get_cpu_kv_cache_bytes()
    for name, nearest in find_unknown_variables().items():
        raise SettingError(f"{name} is not a setting. The nearest is {nearest}.")


def _create_int_parser(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.removeprefix("+").replace("_", "").isdecimal() or int(text) < minimum:
            raise ValueError(f"not an integer of at least {minimum}")
        return int(text)

    return parse


def _parse_bool(text: str) -> bool:
    if text.lower() not in ConfigParser.BOOLEAN_STATES:
        raise ValueError("not a boolean")
    return ConfigParser.BOOLEAN_STATES[text.lower()]


def _parse_writable_path(text: str) -> Path:
    path = Path(os.path.expanduser(text)).absolute()
    if not path.parent.is_dir():
        raise ValueError(f"the directory {path.parent} does not exist")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError("not a file that this user can write")
    return path


def _parse_plan_source(text: str) -> str | Path:
    if text.lower() in (AUTO, REMEASURE, UNTIMED):
        return text.lower()
    if not (path := Path(os.path.expanduser(text)).absolute()).is_file():
        raise ValueError("not a mode, and there is no such file")
    return path


def _parse_pass_choices(text: str) -> dict[str, bool]:
    """Map pass names to on or off; the key "" holds the choice for every other pass."""
    items = filter(None, (item.strip() for item in text.lower().split(",")))
    return {
        "" if item == "none" else item.lstrip("+- ").replace("-", "_") or item: (
            item != "none" and not item.startswith("-")
        )
        for item in items
    }


def _parse_ranges(text: str) -> dict[str, tuple[int, int | None]]:
    """Map pass names to their first and last token count."""
    ranges = {}
    for item in filter(None, (item.strip() for item in text.lower().split(","))):
        if not (match := re.fullmatch(r"([\w-]+)\s*=\s*(\d+)\s*-\s*(\d*)", item)):
            raise ValueError(f"{item!r} is not a name and a range")
        first, last = int(match[2]), int(match[3]) if match[3] else None
        if first < 1 or (last is not None and last < first):
            raise ValueError(f"the range in {item!r} must start at 1 or more, and end no lower")
        ranges[match[1].replace("-", "_")] = first, last
    return ranges


def _parse_backend_choices(text: str) -> dict[str, str]:
    """Map op names to backends; the key "" holds the choice for every other op."""
    items = (item.rpartition("=") for item in text.lower().split(",") if item.strip())
    return {op.strip(): backend.strip() for op, _, backend in items}


DISABLE: Setting[bool] = Setting(
    "VLLM_WEFT_DISABLE",
    False,
    _parse_bool,
    _BOOLEAN_VALUES,
    "Turns off this plugin, and no other: vLLM runs as if it were not installed.",
    affects_graph=False,
)
BACKEND: Setting[dict[str, str]] = Setting(
    "VLLM_WEFT_BACKEND",
    {},
    _parse_backend_choices,
    "auto, reference or a backend's name, then any OP=BACKEND, separated by commas",
    "Which implementation the ops run.",
)
PASSES: Setting[dict[str, bool]] = Setting(
    "VLLM_WEFT_PASSES",
    {},
    _parse_pass_choices,
    "none, +NAME and -NAME, separated by commas",
    "Passes and layer kernels to turn on and off. `none` turns off all not named with `+`.",
)
RANGES: Setting[dict[str, tuple[int, int | None]]] = Setting(
    "VLLM_WEFT_RANGES",
    {},
    _parse_ranges,
    "NAME=FIRST-LAST and NAME=FIRST-, separated by commas",
    "Narrows the token counts for which a pass runs. It never widens them.",
)
PLAN: Setting[str | Path] = Setting(
    "VLLM_WEFT_PLAN",
    AUTO,
    _parse_plan_source,
    f"{AUTO}, {REMEASURE}, {UNTIMED} or the path of a plan file",
    "Where the kernel plan comes from: timings that are cached, timings at every start, no timing, "
    "or a saved plan. Kernels are checked in every case.",
    # The plan itself is in the key.
    affects_graph=False,
)
CALIBRATION_TIMEOUT: Setting[int] = Setting(
    "VLLM_WEFT_CALIBRATION_TIMEOUT",
    60,
    _create_int_parser(1),
    "seconds, as an integer from 1",
    "The time limit of calibration. What it does not reach stays off.",
    affects_graph=False,
)
SP_MIN_TOKENS: Setting[int | None] = Setting(
    "VLLM_WEFT_SP_MIN_TOKENS",
    None,
    _create_int_parser(1),
    "an integer from 1",
    "The first token count that is sequence-parallel. Setting it turns sequence parallelism on "
    "for any model with more than one tensor-parallel rank.",
)
OVERLAP_MIN_TOKENS: Setting[int | None] = Setting(
    "VLLM_WEFT_OVERLAP_MIN_TOKENS",
    None,
    _create_int_parser(2),
    "an integer from 2",
    "The first token count at which collectives overlap with compute. Setting it turns the overlap "
    "on, without timing, for tensor-parallel collectives and for MoE dispatch and combine.",
)
INT8_MIN_TOKENS: Setting[int | None] = Setting(
    "VLLM_WEFT_INT8_MIN_TOKENS",
    None,
    _create_int_parser(1),
    "an integer from 1",
    "The first token count at which a collective sends hidden states as int8. It is lossy.",
)
FUSION_MIN_BYTES: Setting[int] = Setting(
    "VLLM_WEFT_FUSION_MIN_BYTES",
    0,
    _create_int_parser(0),
    "an integer from 0",
    "The minimum memory traffic that a fusion of independent work must save. A fusion that feeds "
    "a producer into its consumer is exempt.",
)
# Inductor's own limits, by their names in its config.
INDUCTOR: dict[str, Setting[int | None]] = {
    # Inductor tries to reorder loops only below this score, so zero would turn that off.
    "score_fusion_memory_threshold": Setting(
        "VLLM_WEFT_SCORE_FUSION_MEMORY_THRESHOLD",
        None,
        _create_int_parser(1),
        "an integer from 1",
        "The minimum bytes of shared memory traffic for which Inductor fuses independent kernels.",
    ),
    "realize_acc_reads_size_threshold": Setting(
        "VLLM_WEFT_REALIZE_ACC_READS_SIZE_THRESHOLD",
        None,
        _create_int_parser(1),
        "an integer from 1",
        "The bytes that one of Inductor's fused kernels may read before it is split.",
    ),
}
VERIFY_MEMORY: Setting[bool] = Setting(
    "VLLM_WEFT_VERIFY_MEMORY",
    False,
    _parse_bool,
    _BOOLEAN_VALUES,
    "For debugging: run each graph once, node by node, and report the first node at which the "
    "estimate of live memory is wrong.",
)
GRAPH_DIFF: Setting[bool] = Setting(
    "VLLM_WEFT_GRAPH_DIFF",
    False,
    _parse_bool,
    _BOOLEAN_VALUES,
    "For debugging: put a diff of each graph that a pass changes in the report.",
)
REPORT: Setting[Path | None] = Setting(
    "VLLM_WEFT_REPORT",
    None,
    _parse_writable_path,
    "the path of a file in a directory that exists",
    "A file to which each rank appends one JSON line for each range and pass.",
    affects_graph=False,
)
