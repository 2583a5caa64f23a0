"""The built-in tracks, one a file."""

# For ideas that name no track, such as a stock optimizer.
DEFAULT = "tabular"
