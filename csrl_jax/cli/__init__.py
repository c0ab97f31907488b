"""The `csrl` command."""
