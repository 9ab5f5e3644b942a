"""Usage logs, which count each request's tokens: the agents' own, and the exports of providers and gateways."""
