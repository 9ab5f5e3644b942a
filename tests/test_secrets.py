"""Which parts of a request's body are kept out of a recording, and which must stay."""

import json

import pytest

from labutils.traffic.record.secrets import Secrets
from support.talks import user

KEY = "planted-0123456789abcdef"
CHAT = {"model": "m", "messages": [user("hello")]}


def stored(body, secrets=None):
    return json.loads((secrets or Secrets()).hidden_in(json.dumps(body).encode()))


@pytest.mark.parametrize("key", [KEY, "planted"])
@pytest.mark.parametrize(
    "fields",
    [
        '{"litellm_key": "KEY"}',
        '{"key": "KEY"}',
        '{"extra_body": {"byokKeys": ["KEY"]}}',
        '{"aws_access_key_id": "KEY", "aws_session_token": "KEY"}',
        '{"vertex_credentials": {"description": "KEY"}}',
        '{"metadata": {"auth": {"user": "KEY"}, "db_passwd": "KEY", "jwt": "KEY"}}',
        '{"extra_headers": {"X-Org": "KEY"}}',
        '{"cache_salt": "KEY"}',
        '{"api_base": "https://me:KEY@gateway.example/v1"}',
        '{"mcp_servers": [{"authorization_token": "KEY", "url": "https://mcp.example/?x=1&sig=KEY"}]}',
        '{"tools": [{"type": "mcp", "headers": {"X-Goog": "KEY"}, "authorization": "KEY"}]}',
        '{"messages": [{"role": "assistant", "content": [{"type": "tool_use", "input": {"apiKey": "KEY"}}]}]}',
        '{"input": [{"role": "user", "content": [{"image_url": "https://files.example/a.png?token=KEY"}]}]}',
    ],
)
def test_a_credential_is_hidden_wherever_it_stands(fields, key):
    assert "planted" not in str(stored(CHAT | json.loads(fields.replace("KEY", key))))


def test_what_bears_on_the_cache_stays_as_it_was_sent():
    schema = {"properties": {"api_key": {"type": "string"}}, "$defs": {"Token": {"type": "string"}}}
    call = {"role": "assistant", "content": [{"type": "tool_use", "input": {"key": "Enter"}}]}
    body = CHAT | {
        "messages": [user('Set "api_key": "mine" at https://a.example/?b=c'), call],
        "prompt_cache_key": "one conversation",
        "max_tokens": 5,
        "format": schema,
        "tools": [{"name": "a", "description": "https://a.example/?b=c", "parameters": schema}],
    }
    sent = json.dumps(body, indent=1).encode()
    assert Secrets().hidden_in(sent) == sent
    assert stored(body | {"api_key": KEY}) | {"api_key": None} == body | {"api_key": None}


def test_a_key_that_was_sent_is_taken_out_of_later_prompts_and_two_keys_still_differ():
    secrets = Secrets()
    salts = [stored(CHAT | {"cache_salt": f"{KEY}{number}"}, secrets)["cache_salt"] for number in (1, 2, 1)]
    assert salts[0] == salts[2] != salts[1]
    assert "planted" not in str(stored({"messages": [user(f"I read {KEY}1.")]}, secrets))


def test_hiding_makes_no_break_in_a_conversation_that_only_appends():
    secrets, result = Secrets(), user(f"The next page is {KEY}, as application/json.")
    call = {"role": "assistant", "content": [{"type": "tool_use", "input": {"page_token": KEY}}]}
    stored({"messages": [result]}, secrets)
    later = {"messages": [result, call], "extra_headers": {"Accept": "application/json"}}
    assert stored(later, secrets)["messages"][0] == result
