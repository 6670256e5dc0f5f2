"""What `--calibration` names, as batches. Files are read one at a time, as they are needed."""
