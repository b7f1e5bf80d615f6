"""The `routefit` command."""

from routefit.cli.commands import main

__all__ = ["main"]
