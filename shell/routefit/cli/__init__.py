"""The `routefit` command."""
