"""A package, or one of the same name that pgx installs would hide it from the tests' other processes."""
