"""A link is all that a notebook needs to reach one model. A study hands them over; none is ever stored."""

import os
from contextlib import ExitStack

import msgspec

from labutils import wording
from labutils.allowance import Allowance
from labutils.attempts import with_retries
from labutils.clients import Endpoint, ModelInfo, Ollama, ServerInfo, connect
from labutils.errors import LabError
from labutils.memory import Room, context_for
from labutils.rig import Rig
from labutils.schema import Role
from labutils.session import Access, Session, open_session

HANDOVER = "LABUTILS_SESSION"


class Link(msgspec.Struct, kw_only=True):
    endpoint: Endpoint
    server: ServerInfo
    name: str  # what the server calls the model
    model: ModelInfo
    local: bool
    paid: bool
    owner: int  # the process that removes any model created through this link
    flag: bool | None = None
    room: Room | None = None
    allowance: Allowance | None = None

    @classmethod
    def to(cls, session: Session, role: Role, model: ModelInfo) -> "Link":
        return cls(
            endpoint=session.client.http.endpoint,
            server=session.client.server,
            name=session.names[role],
            model=model,
            local=session.is_local(model),
            paid=session.is_paid(model),
            owner=os.getpid(),
            room=session.room(model),
        )

    def rig(self, longest: int) -> Rig:
        client = with_retries(lambda: connect(self.endpoint))
        if client.server != self.server:
            raise LabError("Another server has taken the place of the one being measured. Start a new run.")
        if isinstance(client, Ollama):
            client.owner = self.owner
        context = context_for(longest, self.model)
        return Rig(
            client,
            self.name,
            self.model,
            context,
            stored_tokens=context,  # what the server holds from before is unknown, so it is taken to be much
            local=self.local,
            room=self.room,
            allowance=self.allowance,
        )


class Handover(msgspec.Struct):
    """What a study tells a notebook. It goes through the environment, because papermill saves parameters."""

    links: dict[Role, Link]
    notebook: str
    activity_file: str
    draft: bool  # the notebook has findings, which this pass replaces only once it has finished
    spare_until: float  # the time, since 1970, until which a disturbed trial may be measured again


def handed_over() -> Handover | None:
    given = os.environ.get(HANDOVER)
    return msgspec.json.decode(given, type=Handover) if given else None


def other_links(main: Link, access: Access, stack: ExitStack) -> dict[Role, Link]:
    """The endpoints of --also, and the second API of each Ollama, by a label that names no address."""
    listed = [_listed(spec, stack) for spec in access.also]
    twins = [_other_api(link) for link in [main, *listed] if link.server.kind.startswith("ollama")]
    links: dict[Role, Link] = {}
    for link in twins + listed:
        label = wording.endpoint_name(link.server, link.model, link.flag)
        links[f"{label} ({len(links) + 1})" if label in links else label] = link
    return links


def _other_api(link: Link) -> Link:
    url, native = link.endpoint.url, link.server.kind == "ollama"
    endpoint = Endpoint(f"{url}/v1" if native else url.removesuffix("/v1"), link.endpoint.headers)
    server = ServerInfo(kind="ollama-v1" if native else "ollama", version=link.server.version)
    return msgspec.structs.replace(link, endpoint=endpoint, server=server)


def _listed(spec: str, stack: ExitStack) -> Link:
    host, *rest = map(str.strip, spec.split(","))
    options = {name.lower(): value for name, _, value in (option.partition("=") for option in rest)}
    flag = options.get("flag", "").lower()
    if not host or options.keys() - {"model", "key-env", "flag"} or flag not in ("", "on", "off"):
        raise LabError("Write --also as URL[,model=NAME][,key-env=NAME][,flag=on|off].")
    # The study's own key and headers are for its own server alone.
    session = stack.enter_context(open_session(Access(host, options.get("key-env"))))
    link = Link.to(session, "main", session.choose("main", options.get("model")))
    link.flag = flag == "on" if flag else None
    return link
