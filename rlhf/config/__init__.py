"""Config dataclasses. Nothing here imports torch until a config is constructed."""
