"""The recording proxy, its files, and the request formats of the four APIs."""
