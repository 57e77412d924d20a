"""Checks and times each feature on this machine, after the weights load and before compilation."""
