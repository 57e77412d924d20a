"""Inductor's private alias tracker."""

import abc
from collections.abc import Iterable

from torch import fx
from torch._inductor.fx_passes.memory_estimator import GraphAliasTracker, StorageKey
from torch.utils._ordered_set import OrderedSet

__all__ = ["AliasTracker", "StorageKey"]


class AliasTracker(GraphAliasTracker, abc.ABC):
    """A `GraphAliasTracker` whose subclass defines the storages of each node's value."""

    @abc.abstractmethod
    def find_output_storages(self, node: fx.Node) -> Iterable[StorageKey]:
        """Called once for each node, in graph order, during `__init__`."""

    def _get_output_storages(self, node: fx.Node) -> OrderedSet[StorageKey]:  # type: ignore[override]
        return OrderedSet(self.find_output_storages(node))
