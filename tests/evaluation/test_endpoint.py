import dataclasses
import http.server
import json
import logging
import socket
import threading
import time
import traceback

import pytest

from ring_jax.endpoint.cache import cached
from ring_jax.endpoint.client import Client
from ring_jax.errors import RingError
from ring_jax.settings.data import Endpoint

KEY = "sk-test/0123456789abcdef"


def completion(text, finish_reason="stop"):
    return 200, json.dumps({"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}), {}


def refusal(message):
    return 400, json.dumps({"error": {"message": message, "type": "invalid_request_error"}}), {}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body["messages"][0]["content"]
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        self.server.prompts.append(prompt)
        script = self.server.scripts.get(prompt)
        response = script.pop(0) if script else self.server.respond(prompt)
        if response is None:
            return  # Hangs up without a reply.
        status, text, headers = response
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


class Server(http.server.ThreadingHTTPServer):
    """Gives a prompt the responses in `scripts`, then those of `respond`, which answers in capitals."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests, self.prompts, self.scripts = [], [], {}
        self.respond = lambda prompt: completion(prompt.upper())

    def client(self, cache=None, **settings):
        defaults = {"url": f"http://127.0.0.1:{self.server_port}/v1", "model": "m", "retries": 2, "concurrency": 2}
        return Client(Endpoint(**defaults | settings), cache)


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_request_carries_the_settings_and_the_key(server):
    assert server.client(temperature=0.5, max_tokens=None)(["é北"]) == ["É北"]
    body = {"model": "m", "temperature": 0.5, "messages": [{"role": "user", "content": "é北"}]}
    assert server.requests[-1] == ("/v1/chat/completions", f"Bearer {KEY}", body)


def test_no_key_is_sent_when_its_variable_is_unset(server, monkeypatch):
    monkeypatch.delenv("TEACHER_KEY", raising=False)
    server.client(key_variable="TEACHER_KEY").check()
    assert server.requests[0][1] is None


def test_calls_overlap_and_replies_keep_their_order(server):
    client = server.client(concurrency=3, retries=0)
    client.check()
    together = threading.Barrier(3, timeout=5)

    def respond(prompt):
        together.wait()
        return completion(prompt.upper())

    server.respond = respond
    assert client(list("abcdef")) == list("ABCDEF")


def test_only_passing_faults_are_retried(server, caplog):
    server.scripts = {
        "recovers": [(429, "", {}), None],
        "overloaded": [(503, "", {})] * 9,
        "too long": [(400, "", {})],
        "web page": [(200, "<html>", {})],
        "filtered": [completion(None)],
    }
    assert server.client()(list(server.scripts)) == ["RECOVERS", None, None, None, None]
    assert [server.prompts.count(prompt) for prompt in server.scripts] == [3, 3, 1, 1, 1]
    assert "4 of 5 calls" in caplog.text


def test_a_silent_server_times_out(server):
    server.respond = lambda prompt: time.sleep(0.5)
    with pytest.raises(RingError, match="Timeout"):
        server.client(timeout=0.05, retries=0).check()


def test_retry_after_is_obeyed(server):
    client = server.client()
    client.check()
    server.scripts = {"a": [(429, "", {"Retry-After": "0.5"})]}
    start = time.monotonic()
    assert client(["a"]) == ["A"]
    assert time.monotonic() - start >= 0.5


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((401, "", {}), "the key in OPENAI_API_KEY was refused"),
        ((404, '{"error": "no such model"}', {}), "no such model.*Endpoint.model"),
        ((200, "<html>", {}), "not a chat completion"),
        (refusal("Unsupported value: 'temperature' does not support 0."), "Change Endpoint.temperature. None"),
        (refusal("max_tokens is too large: 512."), "Change Endpoint.max_tokens"),
        (completion("", "length"), "ran out of tokens.*Raise Endpoint.max_tokens"),
    ],
)
def test_a_wrong_setting_costs_one_call(server, response, message):
    server.respond = lambda prompt: response
    with pytest.raises(RingError, match=message):
        server.client()([str(number) for number in range(1000)])
    assert len(server.requests) == 1


def test_a_model_that_refuses_max_tokens_gets_the_limit_by_its_newer_name(server, tmp_path):
    working = server.respond
    refused = refusal("'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
    server.respond = lambda prompt: refused if "max_tokens" in server.requests[-1][2] else working(prompt)
    for _ in range(2):  # The second client finds the first one's replies.
        assert server.client(tmp_path, max_tokens=77)(["a", "b"]) == ["A", "B"]
    limits = [(body.get("max_tokens"), body.get("max_completion_tokens")) for _, _, body in server.requests]
    assert limits == [(77, None), (None, 77), (None, 77), (None, 77)]


def test_a_limit_that_is_refused_by_both_names_is_named(server):
    server.respond = lambda prompt: refusal("'max_tokens' or 'max_completion_tokens' is too large: 512.")
    with pytest.raises(RingError, match=r"too large.*Change Endpoint\.max_tokens"):
        server.client().check()
    assert len(server.requests) == 2


@pytest.mark.parametrize("text", ["", "\n\n", None, "<think>First, I", "Done.</think>\n"])
def test_a_reply_that_is_cut_off_before_its_answer_fails_and_is_asked_again(server, tmp_path, caplog, text):
    server.scripts = {"a": [completion(text, "length")], "b": [completion("Yes, because", "length")]}
    assert server.client(tmp_path)(["a", "b"]) == [None, "Yes, because"]
    assert "Raise Endpoint.max_tokens" in caplog.text
    assert server.client(tmp_path)(["a", "b"]) == ["A", "Yes, because"]


def test_empty_replies_in_an_earlier_releases_cache_are_asked_again_once(server, tmp_path):
    url = f"http://127.0.0.1:{server.server_port}/v1/chat/completions"
    identity = json.dumps([url, {"max_tokens": 512, "model": "m", "temperature": 0.0}])
    stored = {"a": "", "b": "<think>First, I", "c": "kept"}
    cached(lambda prompts: [stored[prompt] for prompt in prompts], tmp_path, identity)(list(stored))
    (file,) = tmp_path.glob("*/*")
    file.rename(file.with_stem("z"))  # It is read last, and must not hide the new replies.
    for _ in range(2):
        assert server.client(tmp_path)(list(stored)) == ["A", "B", "kept"]
    assert [server.prompts.count(prompt) for prompt in stored] == [1, 1, 0]


def test_an_unreachable_server_is_named():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"
        with pytest.raises(RingError, match=f"{url}.*server is up"):
            Client(Endpoint(url, "m", retries=1, timeout=1)).check()


def test_a_job_stops_when_the_server_dies_and_resumes_where_it_was(server, tmp_path):
    prompts = [f"p{number}" for number in range(60)]
    working = server.respond
    server.respond = lambda prompt: working(prompt) if len(server.requests) <= 21 else (503, "", {})
    with pytest.raises(RingError, match="HTTP 503"):
        server.client(tmp_path, concurrency=1, retries=0)(prompts)
    assert prompts[-1] not in server.prompts

    server.respond, server.prompts = working, []
    assert server.client(tmp_path)(prompts) == [prompt.upper() for prompt in prompts]
    assert set(server.prompts) & set(prompts) == set(prompts[20:])


@pytest.mark.parametrize(
    ("change", "reply"),
    [({"retries": 0}, "A"), ({"model": "n"}, "new"), ({"temperature": 1.0}, "new"), ({"max_tokens": 9}, "new")],
)
def test_the_cache_depends_on_the_settings_that_shape_a_reply(server, tmp_path, change, reply):
    server.client(tmp_path)(["a"])
    server.respond = lambda prompt: completion("new")
    assert server.client(tmp_path, **change)(["a"]) == [reply]


@pytest.mark.parametrize(
    "echo",
    [
        (401, f"Wrong key {KEY[:-4]}****", {}),
        (400, json.dumps({"error": KEY}).replace("/", r"\/"), {}),
        (500, "x" * 280 + KEY, {}),
    ],
)
def test_a_key_that_the_server_echoes_is_not_shown_or_stored(server, tmp_path, caplog, echo):
    caplog.set_level(logging.DEBUG)
    client = server.client(tmp_path, retries=0)
    server.scripts = {"a": [echo], "b": [completion(f"You sent {KEY}")]}
    assert client(["a", "b"]) == [None, "You sent [key]"]
    server.respond = lambda prompt: echo
    with pytest.raises(RingError) as raised:
        client.check()
    (stored,) = (file.read_text() for file in tmp_path.glob("*/*"))
    shown = [caplog.text, *traceback.format_exception(raised.value), json.dumps(dataclasses.asdict(client.endpoint))]
    assert "0123456789" not in "".join([stored, repr(vars(client)), *shown])


def test_a_placeholder_key_does_not_garble_replies(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "NO")
    assert server.client()(["no"]) == ["NO"]


def test_a_malformed_key_is_refused_without_being_shown(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\nmore")
    with pytest.raises(RingError, match="OPENAI_API_KEY holds") as raised:
        server.client().check()
    assert KEY not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("url", ""),
        ("url", None),
        ("url", "127.0.0.1:8000/v1"),
        ("url", "http://127.0.0.1:secret/v1"),
        ("url", "http://user:secret@127.0.0.1/v1"),
        ("url", "http://127.0.0.1/v1?key=secret"),
        ("model", " "),
        ("key_variable", "gsk_secret"),
        ("concurrency", 0),
        ("concurrency", "8"),
        ("retries", -1),
        ("timeout", 0),
        ("temperature", -1),
        ("max_tokens", 0),
    ],
)
def test_a_bad_setting_is_named_but_not_repeated(name, value):
    with pytest.raises(RingError, match=f"Endpoint.{name}") as raised:
        Endpoint(**{"url": "http://127.0.0.1/v1", "model": "m", name: value})
    assert "secret" not in "".join(traceback.format_exception(raised.value))
