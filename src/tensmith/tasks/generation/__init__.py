"""The loop that writes tokens, for a `Generator` and for Whisper."""
