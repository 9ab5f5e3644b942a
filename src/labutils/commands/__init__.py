"""One module for each command of `labutils`. `cli` parses the options and calls the module's `run`."""
