"""From a recording to its transcript."""
