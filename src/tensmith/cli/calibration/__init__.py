"""Reads the data of `--calibration` as batches, lazily and one file at a time."""
