"""A compiled model for C programs: a header, and one source file or a shared library."""
