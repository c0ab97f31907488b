"""Learners. Each is written for one restriction and one seed."""
