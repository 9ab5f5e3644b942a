"""The `ollama` command. Its wrapper script passes the simulated Mac's folder as the first argument."""

import os
import sys

from support.mac.ollama.routes import Server
from support.mac.state import State


def main(folder, *arguments):
    state = State(folder)
    if arguments in [("--version",), ("-v",)]:
        print(f"ollama version is {state.machine.version}")
        return
    if arguments != ("serve",):
        sys.exit("The stand-in Ollama knows only `serve` and `--version`.")

    env = {name: value for name, value in os.environ.items() if name.startswith(("OLLAMA_", "LLAMA_ARG_"))}
    port = int(env.get("OLLAMA_HOST", state.host).rpartition(":")[2])
    with Server(port, state, env) as server:
        state.log("starts", pid=os.getpid(), env=env)
        server.scheduler.publish()
        while state.is_on():
            server.handle_request()
            server.scheduler.expire_idle()


main(*sys.argv[1:])
