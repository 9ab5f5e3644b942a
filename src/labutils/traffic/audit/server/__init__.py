"""What the server did with each request, going by its counts and times, and why."""
