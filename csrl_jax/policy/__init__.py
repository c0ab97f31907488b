"""A learned policy, and its file."""
