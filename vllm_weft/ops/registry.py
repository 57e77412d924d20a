"""Registers ops, and dispatches each call to an implementation."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.autograd.graph import increment_version

from vllm_weft import settings
from vllm_weft.compat.torch_library import OpOverload, get_schema_arguments
from vllm_weft.ops import backend_registry, checks
from vllm_weft.ops.aliasing import AliasingCheck
from vllm_weft.ops.backend_registry import REFERENCE
from vllm_weft.ops.implementation import Implementation
from vllm_weft.ops.samples import Sample

LIBRARY = torch.library.Library("weft", "FRAGMENT")
OPS: dict[str, "Op"] = {}


class _NoKernels:
    """A backend that computes nothing, which turns an op's `launch` into its fake."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


class Op:
    """One op in `torch.ops.weft`.

    `reference` is the specification in PyTorch; its signature is the schema.
    `check(*args)` raises on invalid input. For valid input that no kernel supports it returns the
    reason, and the reference runs.
    `launch(kernels, *args)` allocates the outputs and calls a backend's module to fill them.
    `samples` are named inputs for tests and benchmarks.
    `mutates` names the arguments that it writes. If one aliases another argument the reference
    runs, unless it is identical to the input that `may_alias` names for it.
    `max_tokens` is the largest token count that `check` accepts for a kernel, if there is one.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        check: Callable[..., str | None],
        launch: Callable[..., Any],
        samples: Mapping[str, Sample],
        mutates: Sequence[str],
        may_alias: Mapping[str, str],
        max_tokens: int | None,
    ) -> None:
        self.name = reference.__name__
        self.file = reference.__module__.rpartition(".")[2]
        self.reference, self.check, self.launch = reference, check, launch
        self.samples, self.mutates, self.max_tokens = samples, mutates, max_tokens
        self._kernels: dict[str, ModuleType | None] = {}
        self._implementations: dict[tuple[str, ModuleType | None], Sequence[Implementation]] = {}

        schema = torch.library.infer_schema(reference, mutates_args=mutates, op_name=self.name)
        LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides,))
        for device_type, dispatch_key in backend_registry.DISPATCH_KEYS.items():
            LIBRARY.impl(self.name, functools.partial(self._dispatch, device_type), dispatch_key)
        LIBRARY.impl(self.name, functools.partial(self.run_with, None), "CompositeExplicitAutograd")
        torch.library.register_fake(f"weft::{self.name}", self._run_fake, lib=LIBRARY)
        self.overload: OpOverload = getattr(torch.ops.weft, self.name).default
        arguments = get_schema_arguments(self.overload)
        self.argument_names = [argument.name for argument in arguments]
        # The dispatcher leaves out trailing arguments that equal their defaults.
        self._defaults = tuple(argument.default_value for argument in arguments)
        self.tensor_indices = {
            argument.name: index
            for index, argument in enumerate(arguments)
            if str(argument.type) in ("Tensor", "Optional[Tensor]")
        }
        self.mutated_indices = [self.tensor_indices[name] for name in mutates]
        self.may_alias = may_alias
        if mutates:
            check_aliasing = AliasingCheck(self.tensor_indices, mutates, may_alias)

            def check_with_aliasing(*args: Any) -> str | None:
                reason = check(*args)
                return check_aliasing(args) or reason

            self.check = check_with_aliasing

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.overload(*args, **kwargs)

    def get_backend(self, device_type: str) -> str:
        """The name of the backend that runs this op on `device_type`."""
        choices = get_backend_choices()
        choice = choices.get(self.name, choices.get("", "auto"))
        name = (
            backend_registry.DEFAULT_FOR_DEVICE.get(device_type, REFERENCE)
            if choice == "auto"
            else choice
        )
        if name == REFERENCE:
            return name
        if reason := backend_registry.unavailable(name, device_type):
            if choice != "auto":
                raise settings.BACKEND.error(reason)
            return REFERENCE
        return name if backend_registry.load_kernels(name, self.file) else REFERENCE

    def kernels(self, device_type: str) -> ModuleType | None:
        """That backend's module, chosen at first use; None for the reference."""
        if device_type not in self._kernels:
            name = self.get_backend(device_type)
            self._kernels[device_type] = (
                None if name == REFERENCE else backend_registry.load_kernels(name, self.file)
            )
        return self._kernels[device_type]

    def get_implementations(self, device_type: str) -> Sequence[Implementation]:
        """In priority order. The last is the reference."""
        key = device_type, self.kernels(device_type)
        if (implementations := self._implementations.get(key)) is None:
            implementations = self._implementations[key] = (
                backend_registry.customize_implementations(
                    device_type, self, self.make_implementations(key[1])
                )
            )
        return implementations

    def make_implementations(self, kernels: ModuleType | None) -> list[Implementation]:
        """The kernel in a backend's module, if one is given, and then the reference."""
        reference = Implementation(REFERENCE, self.reference)
        if kernels is None:
            return [reference]
        return [Implementation("kernel", lambda *args: self.launch(kernels, *args)), reference]

    def select_implementation(
        self, implementations: Sequence[Implementation], args: Sequence[Any]
    ) -> Implementation:
        """Validate all of the op's arguments, and return the first that supports them."""
        if not self.check(*args):
            for implementation in implementations:
                if implementation.supports_args is None or implementation.supports_args(*args):
                    return implementation
        return implementations[-1]

    def bind(self, *args: Any) -> Callable[..., Any]:
        """Validate `args` and select an implementation; return a function that only runs it.

        Its arguments may differ from `args` in tensor data, and in a token count of at most
        `max_tokens`. Nothing checks that. It bypasses the dispatcher, so it cannot be traced.
        """
        args = self.fill_defaults(args)
        device_type = args[min(self.tensor_indices.values())].device.type
        implementation = self.select_implementation(self.get_implementations(device_type), args)
        return lambda *args: self._run(implementation, self.fill_defaults(args))

    def bind_lazily(self) -> Callable[..., Any]:
        """Like `bind`, on the arguments of the first call."""
        run = None

        def call(*args: Any) -> Any:
            nonlocal run
            run = run or self.bind(*args)
            return run(*args)

        return call

    def run_with(self, kernels: ModuleType | None, *args: Any) -> Any:
        """Run on the given backend's module, bypassing PyTorch's dispatcher."""
        args = self.fill_defaults(args)
        return self._run(self.select_implementation(self.make_implementations(kernels), args), args)

    def fill_defaults(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args + self._defaults[len(args) :]

    def _dispatch(self, device_type: str, *args: Any) -> Any:
        args = self.fill_defaults(args)
        implementations = self.get_implementations(device_type)
        return self._run(self.select_implementation(implementations, args), args)

    def _run(self, implementation: Implementation, args: Sequence[Any]) -> Any:
        if self.mutates:  # Kernels write through pointers, which autograd does not see.
            increment_version([args[i] for i in self.mutated_indices if args[i] is not None])
        return implementation.run(*args)

    def _run_fake(self, *args: Any) -> Any:
        args = self.fill_defaults(args)
        # One meta tensor among real ones dispatches here too.
        checks.check_same_device(**{name: args[i] for name, i in self.tensor_indices.items()})
        return self.launch(_NoKernels(), *args)


def define(
    *,
    check: Callable[..., str | None],
    launch: Callable[..., Any],
    samples: Mapping[str, Sample],
    mutates: Sequence[str] = (),
    may_alias: Mapping[str, str] | None = None,
    max_tokens: int | None = None,
) -> Callable[[Callable[..., Any]], Op]:
    """Register the decorated reference as an op. See `Op` for the parts."""

    def register(reference: Callable[..., Any]) -> Op:
        if reference.__name__ not in OPS:
            OPS[reference.__name__] = Op(
                reference, check, launch, samples, mutates, may_alias or {}, max_tokens
            )
        return OPS[reference.__name__]

    return register


def get_backend_choices() -> dict[str, str]:
    """VLLM_WEFT_BACKEND, checked against the ops and backends that exist."""
    choices = settings.BACKEND.get()
    names = ["auto", REFERENCE, *backend_registry.list_names()]
    for op, backend in choices.items():
        if op and op not in OPS:
            raise settings.BACKEND.error(f"{op!r} is not one of the ops {', '.join(sorted(OPS))}")
        if backend not in names:
            raise settings.BACKEND.error(f"{backend!r} is not one of {', '.join(names)}")
    return choices
