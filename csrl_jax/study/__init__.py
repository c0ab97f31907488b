"""Planning a study: a simulator fitted to a pilot, and the planned cohort run on it many times."""
