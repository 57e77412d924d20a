"""Patches to vLLM's frontend and engine core, which have no hook for a plugin's own statistics.

A stat logger plugin would override --disable-log-stats, and does not get a step's token count.
"""

import functools
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any


def add_core_utility(function: Callable[[Any], Any]) -> None:
    """Make `function(engine_core)` callable from the frontend, if this process has an engine."""
    if module := sys.modules.get("vllm.v1.engine.core"):
        setattr(module.EngineCore, _get_utility_name(function), function)


async def call_core_utility(client: Any, function: Callable[[Any], Any]) -> dict[int, Any]:
    """The result of `function` for each data-parallel rank of `client`, an `AsyncMPClient`."""
    ranks = list(client.engine_ranks_managed)
    results = await client.call_utility_all_async(_get_utility_name(function))
    return dict(zip(ranks, results, strict=False))


def _get_utility_name(function: Callable[..., Any]) -> str:
    return f"weft_{function.__name__}"


def get_step_counts(engine_core: Any) -> Counter[int]:
    """The number of steps for each scheduled token count. Counting starts at the first call."""
    scheduler = engine_core.scheduler
    if not hasattr(scheduler, "weft_step_counts"):
        counts: Counter[int] = Counter()
        update_from_output = scheduler.update_from_output

        def count_step(scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
            counts[scheduler_output.total_num_scheduled_tokens] += 1
            return update_from_output(scheduler_output, *args, **kwargs)

        scheduler.weft_step_counts, scheduler.update_from_output = counts, count_step
    return scheduler.weft_step_counts


@functools.cache
def patch_async_llm_init(on_start: Callable[[Any], None]) -> None:
    """Call `on_start(async_llm)` in the first API server of an engine that logs statistics."""
    from vllm.v1.engine.async_llm import AsyncLLM

    initialize = AsyncLLM.__init__

    @functools.wraps(initialize)
    def initialize_and_notify(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if self.log_stats and not kwargs.get("client_index"):
            on_start(self)

    AsyncLLM.__init__ = initialize_and_notify


@functools.cache
def patch_create_engine_config(error_types: tuple[type[Exception], ...]) -> None:
    """Raise a config's error of `error_types` itself, not pydantic's report that contains it."""
    if not (module := sys.modules.get("vllm.engine.arg_utils")):
        return
    from pydantic import ValidationError

    create_engine_config = module.EngineArgs.create_engine_config

    @functools.wraps(create_engine_config)
    def create_config(*args: Any, **kwargs: Any) -> Any:
        try:
            return create_engine_config(*args, **kwargs)
        except ValidationError as error:
            cause = error.errors()[0].get("ctx", {}).get("error")
            if isinstance(cause, error_types):
                raise cause from None
            raise

    module.EngineArgs.create_engine_config = create_config
