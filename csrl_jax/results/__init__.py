"""Storage, statistics and plots. Nothing here runs a JAX program."""
