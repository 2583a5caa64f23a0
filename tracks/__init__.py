"""The built-in tracks, one a file."""
