"""Compiles each task's model, and describes what it needs beside the code."""
