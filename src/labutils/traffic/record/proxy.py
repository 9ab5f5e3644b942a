"""A proxy on loopback that changes nothing, and writes down each chat exchange."""

import asyncio
import io
import re
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import requests
import urllib3
from aiohttp import web
from yarl import URL

from labutils.clients.address import CREDENTIAL, Address
from labutils.common.errors import LabError
from labutils.runs.server_facts import Reply
from labutils.traffic.record.json_files import decode
from labutils.traffic.record.probe import Probe
from labutils.traffic.record.recordings import (
    CHAT_ROUTE,
    CONVERSATION_HEADER,
    SUMMARY_HEADER,
    SUMMARY_MARK,
    Exchange,
    Writer,
)
from labutils.traffic.record.reply_streams import LAST_RECORD, Chunks, ends_in_failure, read_chunks
from labutils.traffic.record.request_settings import Body, as_ollama_reads
from labutils.traffic.record.secrets import Secrets
from labutils.traffic.record.upstream import hosted_upstream

# These describe one connection, not the message.
_PER_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "host", "expect"}
_OWN_NAME = re.compile(r"localhost|[\w.-]+\.(localhost|local|internal)", re.IGNORECASE)
_PRIVATE_NETWORKS = [ip_network(each) for each in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")]


def _is_own_host(header: str) -> bool:
    """Apply Ollama's rule, which we must not let a request past. A web page can point its own domain at 127.0.0.1."""
    host = re.sub(r":\d+$", "", header).strip("[]")
    try:
        address = ip_address(host)
    except ValueError:
        return bool(_OWN_NAME.fullmatch(host))
    return address.is_loopback or address.is_unspecified or any(address in network for network in _PRIVATE_NETWORKS)


def _passed_on(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _PER_HOP]


def _decoded(body: bytes, headers: Mapping[str, str]) -> bytes:
    if "Content-Encoding" not in headers:
        return body
    return urllib3.HTTPResponse(io.BytesIO(body), {"Content-Encoding": headers["Content-Encoding"]}).data


class _Proxy:
    def __init__(self, upstream: Address, writer: Writer, on_line: Callable[[bytes], None]) -> None:
        self._upstream, self._writer, self._on_line = URL(upstream.url), writer, on_line
        self._secrets = Secrets()
        self._hosted = None if upstream.is_loopback else hosted_upstream(upstream.url)
        self._probe = Probe(upstream)
        self._asking = asyncio.Lock()
        self._in_flight = 0
        self._via = None if upstream.is_loopback else requests.utils.get_environ_proxies(upstream.url).get("https")

    async def start(self, port: int) -> int:
        secure = self._upstream.scheme == "https"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0,
                force_close=not secure,  # llama-server closes after a stream, in a race with the next request
                ssl=ssl.create_default_context(cafile=requests.utils.DEFAULT_CA_BUNDLE_PATH) if secure else True,
            ),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept", "Accept-Encoding", "User-Agent", "Content-Type"],
            auto_decompress=False,
            proxy=self._via if secure else None,
        )
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            auto_decompress=False,
            shutdown_timeout=0.2,
            read_bufsize=2**22,
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", port).start()
        return self._runner.addresses[0][1]

    async def stop(self) -> None:
        await self._runner.cleanup()
        await self._session.close()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if not _is_own_host(request.host):
            raise web.HTTPForbidden(text="The recorder answers only to a loopback address.")
        async with self._asking:  # this request may load another model, which our questions would then undo
            self._in_flight += 1
        try:
            return await self._pass_on(request)
        finally:
            self._in_flight -= 1

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        route = CHAT_ROUTE.search(request.path) if request.method == "POST" else None
        body = await request.content.read() if route else b""
        exchange = Exchange(ts=time.time(), path=route[1] if route else None, complete=False)
        chunks: Chunks = []
        ending = False  # the stream's last record has begun
        asking = None
        response = web.StreamResponse()
        started, unrecorded, line = time.perf_counter(), bool(route), b""
        streamed_body = request.content if request.body_exists else None
        prefix, path = self._upstream.raw_path.rstrip("/"), request.rel_url.raw_path_qs
        try:
            async with self._session.request(
                request.method,
                URL(f"{self._upstream.origin()}{'' if path.startswith(f'{prefix}/') else prefix}{path}", encoded=True),
                headers=_passed_on(request.headers),
                data=body if route else streamed_body,
                allow_redirects=False,
            ) as answer:
                exchange.status = answer.status
                response.set_status(answer.status, answer.reason)
                response.headers.extend(_passed_on(answer.headers))
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    if unrecorded:
                        chunks.append((time.perf_counter() - started, chunk))
                        asking = asking or asyncio.create_task(self._ask(exchange, request, body, response, chunk))
                        ending = ending or bool(LAST_RECORD.search(chunk))
                        # On disk before the agent can see the end, so a kill loses no finished exchange.
                        if answer.content.at_eof() or (ending and chunk.endswith(b"\n")):
                            exchange.complete = True
                            await asyncio.shield(asking)
                            line, unrecorded = self._record(exchange, request, body, response, chunks), False
                    await response.write(chunk)
                exchange.complete = True
                await response.write_eof()
        except asyncio.CancelledError:  # the agent hung up, perhaps because the wait was too long
            if not chunks:
                waited_s = time.perf_counter() - started
                exchange.status, exchange.reply = None, Reply(wait_s=waited_s, total_s=waited_s)
            raise
        except (aiohttp.ClientError, OSError) as error:
            if not response.prepared:
                exchange.status = None
                message = f"The recorder cannot reach its upstream server ({type(error).__name__})."
                return web.json_response({"error": {"message": message}}, status=502)
            if request.transport:
                request.transport.close()  # with no last chunk, the agent sees the same cut that we did
        finally:
            if unrecorded:
                line = self._record(exchange, request, body, response, chunks)
            if line:  # only now, so that its analysis does not compete with the reply
                self._on_line(line)
        return response

    async def _ask(
        self, exchange: Exchange, request: web.Request, body: bytes, response: web.StreamResponse, first_chunk: bytes
    ) -> None:
        """Ask the server while it writes the reply. The prompt has been read by then, and the model is loaded."""
        if self._hosted or exchange.status != 200:
            return
        is_llama_server = response.headers.get("Server") == "llama.cpp"
        if str(exchange.path).endswith("completions") and not (is_llama_server or b"fp_ollama" in first_chunk):
            return
        with suppress(Exception):  # what we cannot learn must not cost the request
            async with self._asking:
                if self._in_flight == 1:  # another request may be about to load another model
                    sent = as_ollama_reads(decode(_decoded(body, request.headers), Body), exchange.path)
                    exchange.rendering = await asyncio.to_thread(self._probe.ask, sent)

    def _record(
        self, exchange: Exchange, request: web.Request, body: bytes, response: web.StreamResponse, chunks: Chunks
    ) -> bytes:
        try:
            exchange.headers, body = {}, _decoded(body, request.headers)
            self._secrets.note([*request.headers.items(), *request.query.items()])
            body = self._secrets.hidden_in(body)
            for name, value in request.headers.items():
                if _is_kept(name.lower()):
                    exchange.headers[name.lower()] = value.encode(errors="replace").decode()
                elif mark := SUMMARY_MARK.search(value):  # the rest of that header names the user's folders
                    exchange.headers[name.lower()] = mark[0]
            exchange.server = self._hosted or self._probe.learnt.get(decode(body, _Named).model)
            with suppress(Exception):  # a reply that we cannot read must not cost the request
                if chunks and "Content-Encoding" in response.headers:
                    chunks = [(chunks[-1][0], _decoded(b"".join(chunk for _, chunk in chunks), response.headers))]
                if chunks and exchange.status == 200:
                    exchange.complete &= not ends_in_failure(b"".join(chunk for _, chunk in chunks))
                    exchange.reply = read_chunks(chunks)
            return self._writer.append(exchange, body)
        except Exception as error:
            with suppress(OSError):
                print(f"A request was passed on but not recorded: {error}", file=sys.stderr, flush=True)
            return b""


class _Named(msgspec.Struct):
    model: Any = None


def _is_kept(header: str) -> bool:
    if CREDENTIAL.search(header):
        return False
    return header == "user-agent" or bool(CONVERSATION_HEADER.search(header) or SUMMARY_HEADER.search(header))


@contextmanager
def recording(
    upstream: str, out: Path, port: int = 0, on_line: Callable[[bytes], None] = lambda line: None
) -> Iterator[str]:
    """Run the proxy in a thread, and yield the address that stands for `upstream`."""
    address = Address.parse(upstream)
    if address.is_loopback and URL(address.url).port == port:
        raise LabError("--port is the upstream server's own port. Pick another.")
    with ExitStack() as stack:
        proxy = _Proxy(address, stack.enter_context(closing(Writer(out))), on_line)
        loop = stack.enter_context(closing(asyncio.new_event_loop()))
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        stack.callback(lambda: asyncio.run_coroutine_threadsafe(proxy.stop(), loop).result())
        try:
            port = asyncio.run_coroutine_threadsafe(proxy.start(port), loop).result()
        except OSError:
            raise LabError(f"Port {port} is in use or not allowed. Give --port another.") from None
        yield f"http://127.0.0.1:{port}{URL(address.url).raw_path.rstrip('/')}"
