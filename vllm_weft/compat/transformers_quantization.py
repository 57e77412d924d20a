"""transformers' undocumented matching of a layer's name against `modules_to_not_convert`."""

from transformers.quantizers.quantizers_utils import should_convert_module

__all__ = ["should_convert_module"]
