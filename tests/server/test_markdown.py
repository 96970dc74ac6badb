"""markdown-it, with HTML and tables on, stands for a chat client."""

import re

import lxml.html
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from ring_jax.answering.records import Answer, Evidence, Passage
from ring_jax.corpus.records import Location
from ring_jax.server import markdown

CLIENT = MarkdownIt("commonmark", {"html": True}).enable(["table", "strikethrough"])
PIECES = ["![a](http://b/c)", "[a]: http://b", "[a]", "<img src=x>", "<http://b>", "**", "_", "a_b", "~~", "&lt;", "\\"]
PIECES += [
    "`",
    "```",
    "\n```\n",
    "~~~",
    "\n",
    "\n\n",
    "\r",
    " ",
    "    ",
    "# ",
    "> ",
    "- ",
    "1. ",
    "|",
    "---",
    "=",
    "salt",
]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=10).map("".join).filter(str.strip)


def answer(text, content, title="", source="a.md", location=None):
    passage = Passage(title, content, True, source, 0.0, location)
    return Answer("?", text, Evidence(title, content), True, source, citations=(passage,))


@settings(max_examples=600)
@given(TEXTS, TEXTS, TEXTS, TEXTS)
def test_a_documents_text_never_becomes_a_link_a_picture_a_heading_or_html(text, content, title, source):
    html = CLIENT.render(markdown.with_grounds(answer(text, content, title, source))[0])
    assert set(re.findall(r"<(\w+)", html)) <= {
        "p",
        "br",
        "blockquote",
        "strong",
        "pre",
        "code",
        "ul",
        "ol",
        "li",
        "hr",
    }
    assert lxml.html.fromstring(f"<div>{html}</div>")[-1].text_content().startswith("Source:")


def test_marks_are_shown_as_they_stand_and_code_is_shown_as_code():
    prose = "Call __init__ with a*b, <b>[x](y)</b> and max_retries for $5 &amp; C:\\*."
    shown = lxml.html.fromstring(CLIENT.render(markdown.as_text(f"{prose}\n```sh\nls <a> *\n```\nOr `a*b`.")))
    assert [one.text_content() for one in shown] == [prose, "ls <a> *\n", "Or a*b."]


def test_a_reply_has_the_answer_the_passage_and_the_source_and_comes_back_as_the_answer():
    where = Location("ports.md", (3, 4), url="https://docs.example/a (b)")
    text, [cited] = markdown.with_grounds(answer("*63", "It takes *63.", "Ports", "ports.md", where))
    source = "Source: [ports.md (lines 3 to 4)](https://docs.example/a%20%28b%29)"
    assert text == f"\\*63\n\n> **Ports**\n> \n> It takes \\*63.\n\n{source}"
    assert (text[cited.start_index : cited.end_index], cited.title) == (source, "Ports")
    assert markdown.without_grounds(text) == "*63"
    assert "](" not in markdown.with_grounds(answer("a", "a", location=Location(url="javascript:a")))[0]
