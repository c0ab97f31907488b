"""The papers' experiments. Each module has `task(preset)`."""
