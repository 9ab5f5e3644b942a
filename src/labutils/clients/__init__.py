"""A request in, one Reply out, from any kind of server."""
