"""Pattern matchers for Dynamo and ATen graphs, shared by the fusion passes."""
