"""Reads upstream functions for the contract tests."""

import ast
import inspect
import textwrap


def get_source(function):
    return textwrap.dedent(inspect.getsource(inspect.unwrap(function)))


def get_parameter_names(function):
    return list(inspect.signature(function).parameters)


def get_self_attributes(function):
    """The attributes of `self` that a method uses."""
    nodes = ast.walk(ast.parse(get_source(function)))
    attributes = (node for node in nodes if isinstance(node, ast.Attribute))
    return {node.attr for node in attributes if ast.unparse(node.value) == "self"}
