"""Calling reward hooks, and the built-in rewards."""
