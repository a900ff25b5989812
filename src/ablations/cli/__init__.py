"""The `ablations` command."""
