"""The kernel IR: loops over scalars and fixed-width vectors, in buffers."""
