"""Replacements for vLLM's layers. They work in compiled and uncompiled models."""
