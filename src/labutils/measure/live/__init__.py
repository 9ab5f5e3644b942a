"""The explorer's "Try it live": sends a prompt that the user edits, and works out what the server reused."""
