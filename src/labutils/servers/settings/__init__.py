"""A server's settings: seeing them, choosing others to try, and telling the user how to apply them."""
