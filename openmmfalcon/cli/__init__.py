"""The `openmmfalcon` command."""
