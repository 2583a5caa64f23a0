"""Tune, pair and test, as pure functions over pytrees."""
