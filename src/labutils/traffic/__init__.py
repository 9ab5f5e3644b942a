"""Real traffic: recording an agent, explaining its breaks, and reading traces and usage logs."""
