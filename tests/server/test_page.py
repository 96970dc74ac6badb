"""The page, in a real browser."""

import dataclasses
import shutil

import pytest

from ring_jax.answering.records import Answer, Evidence, Passage
from ring_jax.corpus.records import Location
from ring_jax.server import engine as engine_module
from ring_jax.server.access import Access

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


def ask(page, question):
    page.fill("#question", question)
    page.press("#question", "Enter")
    page.wait_for_selector(".reply:last-child[aria-busy=false]")
    return page.locator(".reply").last


@pytest.mark.parametrize("width", [1200, 340])
def test_a_chat_shows_its_grounds_and_documents_stay_text(served, browser, listening, monkeypatch, width):
    page, fetched = browser.new_page(viewport={"width": width, "height": 640}), []
    page.on("request", lambda request: fetched.append(request.url))
    with listening(served.engine, Access("sesame")) as url:
        page.goto(url)
        page.fill("#key", "sesame")
        page.press("#key", "Enter")
        page.wait_for_selector("#model:has-text('docs')")
        expected = served.ring.ask("Orvale moths and Tarn engines")
        reply = ask(page, expected.question)
        assert reply.locator(".answer").text_content() == reply.locator("mark").text_content() == expected.answer
        assert f"from {expected.source}" in reply.locator(".source").first.text_content()
        reply.locator("summary").click()
        assert reply.locator("details blockquote").all_inner_texts() == [one.content for one in expected.candidates]
        ask(page, "What do Quill engines burn?")
        assert "Searched for" in ask(page, "What is it?").text_content()
        assert "does not come from the documents" in ask(page, "Say hello to everyone.").text_content()

        place = Location(MARKUP, (3, 4), None, "javascript:document.title=1")
        other = Passage(MARKUP, "x" * 300, True, MARKUP, 0.0, dataclasses.replace(place, url="https://docs.example/a"))
        hostile = Answer(
            "", MARKUP, Evidence(MARKUP, f"🙂 {MARKUP}."), True, MARKUP, location=place, candidates=(other,)
        )
        monkeypatch.setattr(engine_module, "begun", lambda *_: [hostile])
        reply = ask(page, MARKUP)
        reply.locator("summary").click()
        assert reply.locator("mark").text_content() == MARKUP and "lines 3 to 4" in reply.text_content()
        assert (page.locator("main img, main script").count(), page.title()) == (0, "RING")
        assert [link.get_attribute("href") for link in page.locator("a").all()] == ["https://docs.example/a"]
        for part in ("html", "main"):
            assert page.locator(part).evaluate("part => part.scrollWidth <= part.clientWidth")
        assert all(one.startswith(url) for one in fetched)
        page.close()
