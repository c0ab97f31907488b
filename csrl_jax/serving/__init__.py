"""CSRL one step at a time, for environments that are not written in JAX."""
