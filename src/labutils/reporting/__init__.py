"""The PDF of a saved run, and of several side by side."""
