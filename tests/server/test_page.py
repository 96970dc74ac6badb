"""The page, in a real browser."""

import dataclasses
import shutil

import pytest

from ring_jax.answering import records
from ring_jax.answering.records import Answer, Evidence, Passage
from ring_jax.corpus.records import Location
from ring_jax.server import engine as engine_module
from ring_jax.server.access import Access
from ring_jax.server.engine import Progress
from tests import tiny
from tests.server.test_api import GENERAL, QUOTED, held

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert program, "These tests need Chromium or Chrome on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture(params=[1200, 340], ids=["desk", "phone"])
def page(request, browser):
    size = {"width": request.param, "height": 640}
    context = browser.new_context(viewport=size, permissions=["clipboard-read", "clipboard-write"])
    yield context.new_page()
    context.close()


def ask(page, question):
    page.fill("#question", question)
    page.press("#question", "Enter")
    return replied(page)


def replied(page):
    page.wait_for_selector(".reply:last-child[aria-busy=false]")
    return page.locator(".reply").last


def resting_on(text, content, **more):
    return Answer("", text, Evidence(MARKUP, content), True, MARKUP, **more)


def test_it_opens_with_the_documents_and_keeps_the_key_and_the_chat(served, page, listening):
    with listening(served.engine, Access("sesame")) as url:
        page.goto(url)
        page.fill("#key", "sesam")
        page.press("#key", "Enter")
        page.wait_for_selector("text=Wrong key")
        page.fill("#key", "sesame")
        page.press("#key", "Enter")
        page.wait_for_selector("text=Ask about 5 documents")
        assert set(page.locator("#welcome li").all_inner_texts()) <= {*tiny.DOCUMENTS, "Ash"}
        page.locator("#welcome button").first.click()
        replied(page)
        expected = served.ring.ask(QUOTED)
        page.click("#clear")
        reply = ask(page, QUOTED)
        assert reply.locator(".answer").inner_text() == reply.locator("mark").text_content() == expected.answer
        assert reply.locator(".source").first.text_content().startswith("Passage from quill")
        for question in ("Which wells hum?", GENERAL, "Who eats copper?"):
            ask(page, question)
        before = page.inner_text("#chat")
        page.reload()
        page.wait_for_selector("#model:has-text('docs')")
        assert page.inner_text("#chat") == before and page.is_hidden("#unlock")


def test_documents_stay_text_and_code_can_be_copied(served, page, monkeypatch):
    fetched, code = [], f"quill --burn {'moss' * 40}"
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(served.url)
    place = Location(MARKUP, (3, 4), None, "javascript:document.title=1")
    other = Passage(MARKUP, "x" * 300, True, MARKUP, 0.0, dataclasses.replace(place, url="https://docs.example/a"))
    text = f"{MARKUP} ![a](b):\n```sh\n{code}\n```"
    hostile = resting_on(text, f"🙂 {text}.", location=place, candidates=(other,))
    monkeypatch.setattr(engine_module, "begun", lambda *_: [hostile])
    reply = ask(page, MARKUP)
    reply.locator("summary").click()
    assert reply.locator("mark").text_content() == text and "lines 3 to 4" in reply.text_content()
    assert (page.locator("main img, main script").count(), page.title()) == (0, "RING")
    assert [link.get_attribute("href") for link in page.locator("a").all()] == ["https://docs.example/a"]
    page.click("text=Copy code")
    page.wait_for_selector("text=Copied")
    assert page.evaluate("navigator.clipboard.readText()") == reply.locator("pre").inner_text().strip() == code
    for part in ("html", "main"):
        assert page.locator(part).evaluate("part => part.scrollWidth <= part.clientWidth")
    assert all(one.startswith(served.url) for one in fetched)


def test_a_long_general_reply_is_rendered_shows_its_warning_first_and_says_that_it_was_cut(served, page, monkeypatch):
    long = Answer("", records.GENERAL + "Some **bold** words.\n\n" * 60)
    monkeypatch.setattr(served.engine, "_finish", lambda ticket, _: ticket.deliver(Progress(long, 9, "length")))
    page.goto(served.url)
    reply = ask(page, QUOTED)
    assert 0 < reply.locator(".warning").bounding_box()["y"] < 320 < reply.bounding_box()["height"]
    assert reply.locator("strong").count() == 60 and "Cut off" in reply.inner_text()
    assert reply.evaluate("reply => getComputedStyle(reply).borderStyle") == "dashed"


def test_a_second_press_asks_nothing_and_stop_keeps_the_draft(served, page, monkeypatch):
    page.goto(served.url)
    page.wait_for_selector("#welcome li")
    with held(served, monkeypatch):
        page.fill("#question", "Which wells hum?")
        page.dblclick("#send")
        page.fill("#question", "A draft")
        page.press("#question", "Enter")
        assert page.get_attribute(".reply", "aria-busy") == "true"
        page.click("#stop")
        assert "Stopped" in replied(page).inner_text()
    assert page.locator(".question").all_inner_texts() == ["Which wells hum?"]
    assert page.input_value("#question") == "A draft"


def test_a_server_that_has_stopped_can_be_tried_again(served, page, listening):
    with listening(served.engine, Access()) as url:
        page.goto(url)
        page.wait_for_selector("#welcome li")
    assert "cannot be reached" in ask(page, QUOTED).inner_text()
    with listening(served.engine, Access(), int(url.rpartition(":")[2])):
        page.click(".reply >> text=Try again")
        page.wait_for_selector("text=Passage from quill")
    assert page.locator(".question").count() == 1
