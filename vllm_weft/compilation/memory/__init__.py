"""Activation memory of FX graphs: aliasing, in-place ops, peak estimates and reordering."""
