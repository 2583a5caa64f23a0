"""All that guesses how a flax module wants to be called. It ends in `adapter.FlaxModel`, which is a `Model`."""
