"""Reading data, recognising its layout, and tokenizing it."""
