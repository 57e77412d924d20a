"""Runs the nodes around a collective as token chunks, so that compute hides the collective."""
