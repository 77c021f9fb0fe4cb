"""Tensor maths only. Importing this package registers the built-in estimators and losses."""

from rlhf.algorithms import advantages, policy_losses

__all__ = ["advantages", "policy_losses"]
