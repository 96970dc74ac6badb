"""The server, through OpenAI's own client. `Ring.ask` is the oracle."""

import concurrent.futures
import contextlib
import dataclasses
import json
import re
import shutil
import signal
import socket
import threading
import time

import httpx
import openai
import pytest

import ring_jax
from ring_jax.answering import generation, records
from ring_jax.answering.records import Answer, Evidence
from ring_jax.cli.main import main
from ring_jax.server import engine as engine_module
from ring_jax.server.access import Access
from ring_jax.server.limits import MOST_BODY_BYTES
from tests import processes, tiny
from tests.run.store_run import STORED

QUOTED, GENERAL = "What do Quill engines burn?", "Say hello."
MIXED = [QUOTED, GENERAL, "Which wells hum?", "Orvale moths and Tarn engines", "List three colours. " * 6, "Add two."]


def client(url, key="unused"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def said(*turns):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)]


def ask(served, *turns, **options):
    return client(served.url).chat.completions.create(
        model="any", messages=said(*turns), extra_body={"bare": True}, **options
    )


def about(reply):
    return reply.model_extra | {"answer": reply.choices[0].message.content}


def connected(url):
    return socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=20)


def metric(url, name):
    return float(re.search(rf"(?m)^{name} (.*)", httpx.get(f"{url}/metrics").text)[1])


def until(condition):
    for _ in range(2000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("It did not happen.")


@contextlib.contextmanager
def held(served, monkeypatch):
    """The engine stops in its next search, until this ends."""
    go, begun = threading.Event(), engine_module.begun
    monkeypatch.setattr(engine_module, "begun", lambda *given: go.wait() and begun(*given))
    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        try:
            first = pool.submit(ask, served, QUOTED)
            until(lambda: served.engine.active)
            yield pool
        finally:
            go.set()
    assert first.result().source == "quill"


@pytest.mark.parametrize(
    "turns", [[QUOTED], [GENERAL], [QUOTED, "moss", "What does it weigh?"], [GENERAL, "No.", "Do!"]]
)
def test_a_reply_is_the_runs_answer_whether_streamed_or_not(served, turns):
    expected, whole = served.ring.ask(turns[-1], history=said(*turns[:-1])), ask(served, *turns)
    assert (whole.choices[0].message.content, whole.source, whole.verified) == (
        expected.answer,
        expected.source,
        expected.verified,
    )
    assert (whole.evidence, whole.source) == (expected.to_json()["evidence"], "quill" if QUOTED in turns else None)
    *chunks, last, counts = ask(served, *turns, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.answer
    assert (chunks[0].choices[0].delta.role, chunks[0].evidence) == ("assistant", whole.evidence)
    assert (last.model_extra, last.choices[0].finish_reason) == (whole.model_extra, whole.choices[0].finish_reason)
    assert (counts.choices, counts.usage) == ([], whole.usage) and (QUOTED in turns or len(chunks) > 3)
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens > 0


def test_max_tokens_and_stop_end_a_reply(served, monkeypatch):
    begun, quoted = engine_module.begun, Answer(QUOTED, "burn moss", Evidence("Quill", "They burn moss."))
    monkeypatch.setattr(
        engine_module, "begun", lambda *given: [quoted] if given[2][0].question == QUOTED else begun(*given)
    )
    for question in (QUOTED, GENERAL):
        whole, cut = (ask(served, question, **limit) for limit in ({}, {"max_completion_tokens": 1}))
        assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 1)
        assert about(whole)["answer"].startswith(about(cut)["answer"].rstrip("\ufffd"))
    assert ask(served, GENERAL, max_tokens=10**6).usage.total_tokens <= 256
    text = about(whole)["answer"]
    stop = text[len(text) // 2 :][:3]
    pieces = [chunk.choices[0].delta.content or "" for chunk in ask(served, GENERAL, stop=[stop], stream=True)]
    assert "".join(pieces) == about(ask(served, GENERAL, stop=stop))["answer"] == text.partition(stop)[0]


@pytest.mark.parametrize("reasons", [True, False])
def test_no_reply_has_reasoning_or_runs_on_into_a_question(served, monkeypatch, reasons):
    """Some of what the tiny model writes stands for the end of a think block, or for the start of a question."""
    text = about(ask(served, GENERAL))["answer"].removeprefix(records.GENERAL)
    before, middle, after = text.partition(re.findall("[a-z]{2}", text[len(text) // 3 :])[0])
    changes = {"ending": "closed"} if reasons else {"stop_texts": (middle,)}
    for chat in (served.ring.library.chat, served.engine.current.ring.library.chat):
        monkeypatch.setattr(chat, "template", dataclasses.replace(chat.template, **changes))
    monkeypatch.setattr("ring_jax.data.chat.END_THINK", middle)
    monkeypatch.setattr(generation, "_endings", generation._endings.__wrapped__)
    whole, expected = ask(served, GENERAL), records.GENERAL + (after if reasons else before).strip()
    assert about(whole)["answer"] == served.ring.ask(GENERAL).answer == expected != ""
    if reasons:
        assert "".join(chunk.choices[0].delta.content or "" for chunk in ask(served, GENERAL, stream=True)) == expected
    else:
        memory = served.ring.library
        [tokens] = generation.write(memory.base, memory.chat, [generation.Request(GENERAL)], 24)
        assert memory.chat.has_ended(tokens) and not memory.chat.has_ended(tokens[:-1])
        assert whole.choices[0].finish_reason == "stop" and whole.usage.completion_tokens < 24


def test_a_reply_does_not_depend_on_its_neighbours_and_nothing_compiles(served, monkeypatch):
    compiled, sizes, begun = metric(served.url, "ring_compilations_total"), [], engine_module.begun
    monkeypatch.setattr(engine_module, "begun", lambda *given: sizes.append(len(given[2])) or begun(*given))
    questions = [*MIXED, " ".join(f"{QUOTED} {number}" for number in range(4)), " ".join(map(str, range(30)))]
    alone = [about(ask(served, question)) for question in questions]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert [*pool.map(lambda question: about(ask(served, question)), questions * 3)] == alone * 3
    ask(served, QUOTED, "moss", "What about Orvale?")
    httpx.post(f"{served.url}/v1/search", json={"question": MIXED[3], "top": 20}).raise_for_status()
    assert max(sizes) > 1 and metric(served.url, "ring_compilations_total") == compiled


def test_search_gives_passages_alone(served):
    found = httpx.post(f"{served.url}/v1/search", json={"question": MIXED[3], "top": 3}).json()["passages"]
    assert [one["content"] for one in found] == [one.content for one in served.ring.search(MIXED[3], 3)]
    followed = httpx.post(f"{served.url}/v1/search", json={"messages": said(QUOTED, "moss", "What is it?"), "top": 1})
    assert followed.json()["passages"][0]["source"] == "quill" and len(found) == 3
    assert [model.id for model in client(served.url).models.list()] == [client(served.url).models.retrieve("docs").id]


@pytest.mark.parametrize(
    ("given", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": said(" ")}, "messages"),
        ({"messages": said("a", "b")}, "messages"),
        ({"messages": said("word " * 200)}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 2}, "n"),
    ],
)
def test_a_bad_request_gets_openais_error(served, given, param):
    with pytest.raises(openai.BadRequestError) as raised:
        client(served.url).chat.completions.create(**{"model": "any", "messages": said(QUOTED)} | given)
    assert (raised.value.type, raised.value.param) == ("invalid_request_error", param)


def test_what_is_not_json_too_large_or_elsewhere_gets_that_shape_too(served):
    url, large = f"{served.url}/v1/chat/completions", b" " * (MOST_BODY_BYTES + 1)
    bodies = (b"{", b"[" * 10_000, b'{"messages": [{"role": "user", "content": "\\ud800"}]}', large, iter([large]))
    replies = [*(httpx.post(url, content=body) for body in bodies), httpx.get(url), httpx.get(f"{url}/more")]
    assert [reply.status_code for reply in replies] == [400, 400, 400, 413, 413, 405, 404]
    assert all(reply.json()["error"].keys() == {"message", "type", "param", "code"} for reply in replies)


def test_a_full_queue_refuses_at_once_and_a_client_that_leaves_frees_its_place(served, monkeypatch):
    with held(served, monkeypatch) as pool:
        with pytest.raises(openai.APITimeoutError):
            ask(served, QUOTED, timeout=0.2)
        until(lambda: not served.engine.waiting)
        waiting = [pool.submit(ask, served, QUOTED) for _ in range(14)]
        until(lambda: served.engine.waiting == 14)
        with pytest.raises(openai.RateLimitError):
            ask(served, QUOTED)
        assert httpx.get(f"{served.url}/health").json() == {"status": "ok"}
    assert {one.result().source for one in waiting} == {"quill"}


def test_a_request_that_waits_is_sent_signs_of_life(served, monkeypatch):
    monkeypatch.setattr("ring_jax.server.keep_alive._SILENT_SECONDS", 0.05)
    with held(served, monkeypatch) as pool:
        whole = pool.submit(ask, served, QUOTED, timeout=0.5)
        streamed = pool.submit(lambda: [*ask(served, QUOTED, stream=True, timeout=0.5)])
        time.sleep(1)
    assert whole.result().source == streamed.result()[-1].source == "quill"


def test_a_stream_that_is_dropped_frees_its_slot(served, monkeypatch):
    steps, step = [], served.engine._slots.step
    monkeypatch.setattr(served.engine._slots, "step", lambda _: steps.append(time.sleep(0.05)) or step(1))
    with ask(served, GENERAL, stream=True, max_tokens=200) as stream:
        next(stream)
    until(lambda: not served.engine.active)
    monkeypatch.undo()
    assert len(steps) < ask(served, GENERAL, max_tokens=200).usage.completion_tokens


def test_a_failed_search_does_not_cost_a_response_that_is_being_written(served, monkeypatch):
    step, expected = served.engine._slots.step, served.ring.ask(GENERAL).answer
    monkeypatch.setattr(served.engine._slots, "step", lambda _: time.sleep(0.02) or step(1))
    with ask(served, GENERAL, stream=True) as stream:
        monkeypatch.setattr(engine_module, "begun", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            ask(served, QUOTED)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == expected


@pytest.mark.parametrize("sent", [b"", b"POST /v1/search HT", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\nGET /hea"])
def test_an_idle_or_half_sent_connection_is_closed_and_a_slow_reply_is_not(served, monkeypatch, sent):
    monkeypatch.setattr("ring_jax.server.connections._SECONDS_FOR_HEADERS", 0.3)
    with held(served, monkeypatch), connected(served.url) as connection:
        connection.sendall(sent)
        assert (b"200 OK" in b"".join(iter(lambda: connection.recv(999), b""))) == sent.startswith(b"GET")


def test_a_system_message_is_kept_or_refused_and_usage_counts_what_is_kept(served, monkeypatch):
    prompts, enter, chat = [], served.engine._slots.enter, served.ring.library.chat
    monkeypatch.setattr(served.engine._slots, "enter", lambda *given: prompts.append(given[1]) or enter(*given))

    def reply(words):
        messages = [{"role": "system", "content": "moss " * words}, *said("Old " * 60, "Yes.", GENERAL)]
        return client(served.url).chat.completions.create(model="any", messages=messages, max_tokens=200)

    assert reply(150).usage.prompt_tokens == len(prompts[0])
    assert chat.decode(prompts[0]).count("moss") == 150 and "Old" not in chat.decode(prompts[0])
    with pytest.raises(openai.BadRequestError, match="system message"):
        reply(250)


def test_a_key_is_needed_where_one_is_set_and_other_sites_are_refused_where_none_is(served, listening, capsys):
    with listening(served.engine, Access("sesame")) as url:
        assert client(url, "sesame").models.list().data and httpx.get(f"{url}/health").is_success
        with pytest.raises(openai.AuthenticationError):
            client(url, "sesam").chat.completions.create(model="any", messages=said(QUOTED))
        assert httpx.post(f"{url}/v1/search").status_code == httpx.get(f"{url}/metrics").status_code == 401
    forwarded = [{name: "192.0.2.7"} for name in ("X-Forwarded-For", "Forwarded", "X-Real-IP", "Via")]
    for headers in ({"Host": "rebound.example"}, {"Origin": "https://elsewhere.example"}, *forwarded):
        assert httpx.get(f"{served.url}/v1/models", headers=headers).status_code == 403
    with connected(served.url) as bare_proxy:
        bare_proxy.sendall(b"GET /v1/models HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
        assert b" 403 " in bare_proxy.recv(99)
    with listening(served.engine, Access(anyone=True)) as url:
        assert httpx.get(f"{url}/v1/models", headers=forwarded[0]).is_success
    assert main(["serve", str(served.run), "--host", "0.0.0.0"]) == 2 and "RING_API_KEY" in capsys.readouterr().err
    assert main(["serve", str(served.run), "--port", served.url.rpartition(":")[2]]) == 2
    assert "Cannot listen" in capsys.readouterr().err


def test_only_the_sites_that_are_named_may_call_from_a_browser(served, listening, capsys):
    site, asks = "https://chat.example", {"Access-Control-Request-Method": "POST"}
    with listening(served.engine, Access(origins=(site,))) as url:
        for origin, is_allowed in ((site, True), ("https://other.example", False)):
            before = httpx.options(f"{url}/v1/responses", headers=asks | {"Origin": origin})
            reply = httpx.get(f"{url}/v1/models", headers={"Origin": origin})
            assert before.is_success == reply.is_success == is_allowed
            assert reply.headers.get("access-control-allow-origin") == (site if is_allowed else None)
    assert main(["serve", str(served.run), "--allow-origin", "*"]) == 2 and "needs a key" in capsys.readouterr().err


def test_a_change_of_the_run_is_taken_up_at_once_and_no_request_is_dropped(served, tmp_path, monkeypatch):
    done = threading.Event()

    def keep_asking():
        return {ask(served, QUOTED).source for _ in iter(lambda: done.wait(0.3), True)}

    assert ask(served, "Who wears yellow hats?").source == "tarn"
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        asking = [pool.submit(keep_asking) for _ in range(3)]
        try:
            ring_jax.forget(served.run, documents="tarn", erase=False, base=served.run.with_name("base"))
            after = ask(served, "Who wears yellow hats?")
            newer = tiny.write_jsonl(tmp_path / "a.jsonl", [{"id": "ash", "title": "Ash", "text": "Ash wells sing."}])
            ring_jax.update(served.run, newer, "more", base=served.run.with_name("base"))
            assert ask(served, "Which wells?").evidence["content"] == "Ash wells sing."
        finally:
            done.set()
    assert "Drummers" not in after.to_json() and [one.result() for one in asking] == [{"quill"}] * 3
    assert (metric(served.url, "ring_reloads"), metric(served.url, "ring_units")) == (2, 4)

    monkeypatch.setattr("ring_jax.server.current._SECONDS_BEFORE_TRYING_AGAIN", 0)
    served.run.rename(tmp_path / "deleted")
    with pytest.raises(openai.InternalServerError, match="is gone"):
        ask(served, QUOTED)
    (tmp_path / "deleted").rename(served.run)
    assert ask(served, QUOTED).source == "quill"
    monkeypatch.setattr("ring_jax.loading.reloaded", lambda *_: 1 / 0)
    ring_jax.forget(served.run, documents="quill", erase=False)
    with pytest.raises(openai.InternalServerError, match="cannot be loaded"):
        ask(served, QUOTED)
    assert httpx.get(f"{served.url}/health").status_code == 503


@pytest.mark.slow
def test_the_command_serves_a_released_run_and_sigterm_lets_its_requests_finish(tmp_path):
    shutil.unpack_archive(STORED / "format2.zip", tmp_path)
    words = ["serve", tmp_path / "run", "--base", tmp_path / "base", "--port=0", "--slots=1", "--no-decline"]
    with processes.started(words) as server, concurrent.futures.ThreadPoolExecutor(4) as pool:
        url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line)))
        body = {"messages": said(GENERAL), "max_tokens": 900}
        replies = [pool.submit(httpx.post, f"{url}/v1/chat/completions", json=body, timeout=300) for _ in range(4)]
        until(lambda: metric(url, "ring_waiting") + metric(url, "ring_active") + sum(x.done() for x in replies) >= 4)
        assert not all(reply.done() for reply in replies)
        server.send_signal(signal.SIGTERM)
        assert len({json.dumps(reply.result().json()["choices"]) for reply in replies}) == 1
        status, _, err = processes.ended(server)
    assert status == 0 and "Traceback" not in err, err
