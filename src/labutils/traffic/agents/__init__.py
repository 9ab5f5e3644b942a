"""Real coding agents, installed and driven through the recorder with a network of loopback alone."""
