"""The endpoints that the visibility notebook asks besides the run's own model."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from labutils.clients.address import Address
from labutils.common.errors import LabError
from labutils.runs.description import endpoint_name
from labutils.runs.records import Role
from labutils.runs.server_facts import ServerInfo
from labutils.servers.connection import Connection
from labutils.servers.server import ServerOptions, open_connection


def other_endpoints(main: Connection, also: Sequence[str], stack: ExitStack) -> dict[Role, Connection]:
    """Connect to the servers of --also and to the second API of each Ollama. Their labels name no address."""
    listed = [_listed(entry, stack) for entry in also]
    second_apis = [_second_api(each) for each in [main, *listed] if each.server.kind.startswith("ollama")]
    connections: dict[Role, Connection] = {}
    for connection in second_apis + listed:
        label = endpoint_name(connection.server, connection.model, connection.flag)
        if label in connections:
            label += f" ({len(connections) + 1})"
        connections[label] = connection
    return connections


def _second_api(connection: Connection) -> Connection:
    url = connection.address.url
    if connection.server.kind == "ollama":
        url, kind = f"{url}/v1", "ollama-v1"
    else:
        url, kind = url.removesuffix("/v1"), "ollama"
    server = ServerInfo(kind=kind, version=connection.server.version)
    return replace(connection, address=Address(url, connection.address.headers), server=server)


def _listed(entry: str, stack: ExitStack) -> Connection:
    host, *rest = map(str.strip, entry.split(","))
    given = {name.lower(): value for name, _, value in (option.partition("=") for option in rest)}
    flag = given.get("flag", "").lower()
    if not host or given.keys() - {"model", "key-env", "flag"} or flag not in ("", "on", "off"):
        raise LabError("Write --also as URL[,model=NAME][,key-env=NAME][,flag=on|off].")
    # The study's own key and headers are for its own server alone.
    options = ServerOptions(host, model=given.get("model"), api_key_env=given.get("key-env"))
    connection = stack.enter_context(open_connection(options))
    connection.flag = {"on": True, "off": False}.get(flag)
    return connection
