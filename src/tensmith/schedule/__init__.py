"""Decides what is stored, where and how, and which work runs together."""
