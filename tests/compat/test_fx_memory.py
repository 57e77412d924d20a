import operator

import torch
from torch import fx

from vllm_weft.compat.fx_memory import AliasTracker, StorageKey


def test_alias_tracker_uses_the_storages_of_its_subclass():
    graph = fx.Graph()
    allocator = graph.placeholder("x")
    view = graph.call_function(operator.pos, (allocator,))
    user = graph.call_function(operator.neg, (view,))
    tensor = torch.ones(3)
    key = StorageKey(tensor.untyped_storage(), tensor.device)

    class Tracker(AliasTracker):
        def find_output_storages(self, node):
            return [] if node is user else [key]

    tracker = Tracker(list(graph.nodes))

    assert key.storage.nbytes() == tensor.nbytes
    assert tracker.storage_to_allocator == {key: allocator}
    assert list(tracker.node_to_output_storages[view]) == [key]
    assert list(tracker.storage_to_uses[key]) == [view, user]
    assert list(tracker.get_storage_uses(user)) == [key]
    assert [list(tracker.get_fresh_allocations(node)) for node in graph.nodes] == [[key], [], []]
