"""An MCP server on standard input and output, with two tools that are listed and never called."""

import json
import sys

_TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
_TOOLS = [
    {"name": "count_vowels", "description": "Count the vowels in a text.", "inputSchema": _TEXT},
    {"name": "reverse_text", "description": "Write a text backwards.", "inputSchema": _TEXT},
]


def main() -> None:
    for request in map(json.loads, sys.stdin):
        if "id" not in request:  # a notification
            continue
        results = {
            "initialize": {
                "protocolVersion": request.get("params", {}).get("protocolVersion"),
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "labmcp", "version": "1"},
            },
            "tools/list": {"tools": _TOOLS},
            "ping": {},
        }
        known = request["method"] in results
        reply = {"result": results[request["method"]]} if known else {"error": {"code": -32601, "message": "No method"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)


if __name__ == "__main__":
    main()
