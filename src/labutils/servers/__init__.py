"""Finding or starting a server, choosing a model that fits, and the connection that guards each request."""
