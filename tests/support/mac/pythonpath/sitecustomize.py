"""Python runs this as it starts, in the command and in each notebook's kernel."""

import os

if folder := os.environ.get("SIMULATED_MAC"):
    from support.mac import hook
    from support.mac.state import State

    hook.install(State(folder))
