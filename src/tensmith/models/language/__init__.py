"""Makes a `Program` that generates text of a transformers model, from its own definition."""
