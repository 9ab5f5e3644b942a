"""The `run` that a notebook opens: trials from disk or from the server, and the findings that it leaves."""
