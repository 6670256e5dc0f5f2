"""Each turns a model of some kind into a `Program`."""
