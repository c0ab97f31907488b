"""What a log says of some rules, before anything is deployed. Nothing here knows of a file format."""
