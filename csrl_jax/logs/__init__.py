"""From a file of past episodes to one `Log`. Nothing here knows of a model."""
