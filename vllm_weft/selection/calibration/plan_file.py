"""The plan as a file that users can keep, and pin with VLLM_WEFT_PLAN."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator

from vllm_weft import settings
from vllm_weft.report import json_store
from vllm_weft.report.records import Tokens
from vllm_weft.selection.plan import DEFAULT_VARIANT, ShapePlan

Shapes = Mapping[str, Mapping[str, ShapePlan]]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    # The first and last token count, or the reason that the feature is off.
    tokens: tuple[PositiveInt, PositiveInt | None] | Annotated[str, Field(min_length=1)]
    variant: str = DEFAULT_VARIANT
    speedups: dict[int, float] = {}

    @field_validator("tokens")
    @classmethod
    def _check_order(cls, tokens: Any) -> Any:
        if not isinstance(tokens, str) and tokens[0] > (tokens[1] or tokens[0]):
            raise ValueError("the range ends before it starts")
        return tokens


class _PlanFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1]
    features: dict[str, dict[str, _Entry]]


def save_plan(path: Path, shapes: Shapes) -> None:
    features = {
        name: {
            shape: {"tokens": plan.selection, "variant": plan.variant, "speedups": plan.speedups}
            for shape, plan in plans.items()
        }
        for name, plans in shapes.items()
    }
    json_store.write_text(path, json.dumps({"format": 1, "features": features}, indent=1) + "\n")


def load_pinned_plan() -> Shapes | None:
    """The plan that the setting names, or None if it names none."""
    if not isinstance(path := settings.PLAN.get(), Path):
        return None
    try:
        plan_file = _PlanFile.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        first = error.errors()[0]
        location = " > ".join(map(str, first["loc"])) or "the top level"
        raise settings.PLAN.error(f"not a plan, at {location}: {first['msg']}") from None
    except (OSError, ValueError) as error:
        raise settings.PLAN.error(f"not a readable JSON file: {error}") from None
    return {
        name: {
            shape: ShapePlan(
                entry.tokens if isinstance(entry.tokens, str) else Tokens(*entry.tokens),
                entry.variant,
                entry.speedups,
            )
            for shape, entry in entries.items()
        }
        for name, entries in plan_file.features.items()
    }
