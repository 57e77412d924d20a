"""The checks of `vllm-weft doctor`. Each yields findings; a finding with a `fix` is a problem."""

import importlib.metadata
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from packaging.requirements import Requirement

from vllm_weft import extensions, settings
from vllm_weft.plugin import detection

if TYPE_CHECKING:
    from vllm_weft.ops.registry import Op

_REINSTALL = "Reinstall vllm-weft in vLLM's environment."
_NUM_SAMPLE_TOKENS = 3


@dataclass
class Finding:
    section: str
    name: str
    value: str
    note: str = ""
    fix: str | None = None


def run_checks() -> Iterator[Finding]:
    """Kernels are checked only if all the other checks pass."""
    findings = [*_check_platform(), *_check_versions(), *_check_settings()]
    if detection.detect().platform:
        findings += _check_extensions()
    if not any(finding.fix for finding in findings):
        findings += _check_choices()
    yield from findings
    if not any(finding.fix for finding in findings):
        yield from _check_kernels()


def _check_platform() -> Iterator[Finding]:
    name, reason, fix = detection.detect()
    note = reason if name else f"the plugin is off: {reason}"
    yield Finding("Platform", "platform", name or "none", note, fix)
    for group in detection.PLUGIN_GROUPS:
        if not importlib.metadata.entry_points(group=group, name="weft"):
            yield Finding("Platform", group, "missing", "vLLM cannot find the plugin", _REINSTALL)


def _check_versions() -> Iterator[Finding]:
    """Check each version against its dependents' requirements. vllm-ascend overrides vLLM's."""
    yield Finding("Versions", "python", platform.python_version())
    dependents = ["vllm-weft", "vllm-ascend", "torch-npu", "vllm"]
    names = [*dependents, "torch", "triton", "triton-ascend"]
    versions = {name: version for name in names if (version := _get_version(name))}
    if "vllm-ascend" in versions:
        dependents.remove("vllm")
    requirements = [
        (dependent, requirement)
        for dependent in dependents
        if dependent in versions
        for requirement in map(Requirement, importlib.metadata.requires(dependent) or ())
        if requirement.specifier and (not requirement.marker or requirement.marker.evaluate())
    ]
    for name, version in versions.items():
        finding = Finding("Versions", name, version)
        for dependent, requirement in (
            requirement for requirement in requirements if requirement[1].name == name
        ):
            finding.note = f"{dependent} requires {requirement.specifier}"
            if not requirement.specifier.contains(version, prereleases=True):
                finding.fix = f"Install '{name}{requirement.specifier}'."
                break
        yield finding


def _get_version(name: str) -> str | None:
    return next(
        (distribution.version for distribution in importlib.metadata.distributions(name=name)), None
    )


def _check_settings() -> Iterator[Finding]:
    for name, setting in settings.ALL.items():
        raw_value = os.environ.get(name, "").strip()
        source = "environment" if raw_value else "default"
        finding = Finding("Settings", name, raw_value or setting.default_text, source)
        try:
            setting.get()
        except settings.SettingError as error:
            finding.note, finding.fix = str(error), "Correct it, or unset it."
        yield finding
    try:
        settings.get_cpu_kv_cache_bytes()
    except settings.SettingError as error:
        name = settings.CPU_KV_CACHE_SPACE
        yield Finding("Settings", name, os.environ[name], str(error), "Correct it, or unset it.")
    for name, closest_name in settings.find_unknown_variables().items():
        yield Finding("Settings", name, os.environ[name], "not a setting", f"Write {closest_name}.")


def _check_extensions() -> Iterator[Finding]:
    for group in (extensions.BACKENDS, extensions.PASSES):
        for entry in extensions.get_entry_points(group):
            finding = Finding("Extensions", entry.name, entry.value, group)
            try:
                extensions.load(entry)
            except extensions.ExtensionError as error:
                finding.note, finding.fix = error.cause, error.FIX
            yield finding


def _check_choices() -> Iterator[Finding]:
    """The settings and extensions that name passes, ops and backends."""
    from vllm.platforms import current_platform

    from vllm_weft.compilation import pass_registry
    from vllm_weft.ops import OPS

    try:
        pass_registry.validate_pass_choices(pass_registry.get_known_passes())
        for op in OPS.values():
            op.get_backend(current_platform.device_type)
    except settings.SettingError as error:
        yield Finding("Choices", "setting", "", str(error), "Correct it, or unset it.")
    except extensions.ExtensionError as error:
        yield Finding("Choices", "extension", "", error.cause, error.FIX)


def _check_kernels() -> Iterator[Finding]:
    from vllm.platforms import current_platform

    from vllm_weft.ops import OPS, backend_registry

    device = current_platform.device_type
    default_backend = backend_registry.DEFAULT_FOR_DEVICE[device]
    if reason := backend_registry.unavailable(default_backend, device):
        yield Finding("Ops", f"{default_backend} backend", "unavailable", reason, _REINSTALL)
    for name in sorted(OPS):
        yield _check_op(OPS[name], device)


def _check_op(op: "Op", device: str) -> Finding:
    """Compare the kernel of `op` with its reference on the first sample."""
    import torch

    from vllm_weft.ops.compare import assert_matches_reference
    from vllm_weft.ops.samples import Inputs

    finding = Finding("Ops", op.name, op.get_backend(device))
    if not (kernels := op.kernels(device)):
        return finding
    torch.manual_seed(0)
    try:
        arguments = next(iter(op.samples.values()))(
            Inputs(_NUM_SAMPLE_TOKENS, torch.bfloat16, device)
        )
        assert_matches_reference(op, kernels, arguments)
        finding.note = "matches its reference"
    except Exception as error:  # A kernel that does not compile can raise anything.
        finding.note = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        finding.fix = f"Set {settings.BACKEND.name}={op.name}=reference, and report this."
    return finding
