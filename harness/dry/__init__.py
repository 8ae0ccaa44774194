"""A GPU that runs no kernel, under which all of torch's host code runs. See docs/dry-run.md."""

from harness.dry.environment import dry_environment

__all__ = ["dry_environment"]
