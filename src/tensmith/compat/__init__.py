"""Other libraries' spellings, for code that moves to Tensmith."""
