"""`python -m csrl_jax` is the `csrl` command."""

from csrl_jax.cli.app import main

main()
