"""Texts and images, on their way into an encoder."""
