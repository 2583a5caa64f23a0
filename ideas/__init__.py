"""The built-in ideas, one a file."""
