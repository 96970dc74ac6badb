"""What real clients send and show. The retrievers are the code that the docs give."""

import asyncio
import json
import os
import re
import sys

import openai
import pytest
from openai.types.responses import Response

from ring_jax.server import engine as engine_module
from tests import tiny
from tests.server.test_api import GENERAL, QUOTED, client, said
from tests.test_docs import ROOT

SHOWN = f"> **Quill**\n> \n> {tiny.DOCUMENTS['Quill']}\n\nSource: quill"


def completed(served, messages, **options):
    return client(served.url).chat.completions.create(model="any", messages=messages, **options)


def test_the_text_has_the_passage_and_the_source_and_so_have_the_annotations(served):
    whole = completed(served, said(QUOTED))
    message = whole.choices[0].message
    assert message.content.startswith(f"{whole.answer}\n\n{SHOWN}")
    [cited] = (one.url_citation for one in message.annotations)
    assert (message.content[cited.start_index : cited.end_index][:13], cited.title) == ("Source: quill", "Quill")
    deltas = [chunk.choices[0].delta for chunk in completed(served, said(QUOTED), stream=True)]
    assert "".join(delta.content or "" for delta in deltas) == message.content
    assert [one for delta in deltas for one in delta.to_dict().get("annotations", ())] == message.to_dict()[
        "annotations"
    ]


def test_refusals_pictures_and_tools_in_the_history_are_passed_over(served, monkeypatch):
    asked, begun = [], engine_module.begun
    monkeypatch.setattr(engine_module, "begun", lambda *given: asked.extend(given[2]) or begun(*given))
    earlier = completed(served, said(QUOTED))
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {
            "role": "user",
            "content": [{"type": "text", "text": "Look."}, {"type": "image_url", "image_url": {"url": ""}}],
        },
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        *said(QUOTED, earlier.choices[0].message.content, "Which moths?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Nothing."},
        {"role": "system", "content": "Be brief."},
    ]
    completed(served, messages)
    assert [turn.content for turn in asked[-1].history] == ["Be brief.", "Look.", "No.", QUOTED, earlier.answer]
    assert asked[-1].question == "Which moths?"


@pytest.mark.parametrize("question", [QUOTED, GENERAL])
def test_a_response_is_the_completion_whether_streamed_or_not(served, question):
    responses, message = client(served.url).responses, completed(served, said(question)).choices[0].message
    whole = Response.model_validate(responses.create(model="any", input=question).to_dict())
    assert whole.output_text == message.content
    assert [one.url for one in whole.output[0].content[0].annotations] == (["quill"] if question == QUOTED else [])
    with responses.stream(model="any", input=said(question)) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
    assert "".join(deltas) == message.content


def test_a_response_says_that_it_was_cut_and_none_is_kept(served):
    responses = client(served.url).responses
    cut = responses.create(model="any", input=GENERAL, instructions="Be brief.", max_output_tokens=1)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        1,
    )
    with pytest.raises(openai.BadRequestError, match="keeps no conversation"):
        responses.create(model="any", input=GENERAL, previous_response_id=cut.id)


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ('Name this chat. Give JSON: { "title": "..." }\n<chat_history>', {"title": QUOTED}),
        ('Label it, as { "tags": ["a"] }\n<chat_history>', {"tags": ["engines", "quill", "burn"]}),
        ('What next? { "follow_ups": ["a"] }\n<chat_history>', {"follow_ups": []}),
        ("Write a short title for this conversation.", QUOTED),
    ],
)
def test_a_clients_own_request_is_answered_with_no_search_however_long(served, monkeypatch, task, expected):
    monkeypatch.setattr(served.engine, "submit", None)
    reply = completed(served, said(f"{task}\nUSER: {QUOTED}\nASSISTANT: {'moss ' * 900}")).choices[0].message.content
    assert reply == (expected if isinstance(expected, str) else json.dumps(expected))


def test_a_question_about_titles_is_searched_for(served):
    assert completed(served, said(f"How do I generate a title for a chat? {QUOTED}")).source == "quill"


def from_the_docs(name, url):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/serving.md").read_text())
    [code], names = (block for block in blocks if f"class {name}" in block), {}
    exec(code.replace("http://127.0.0.1:8000", url), names)
    return names[name]()


@pytest.mark.slow
def test_langchain(served):
    from langchain_openai import ChatOpenAI

    for responses in (False, True):
        model = ChatOpenAI(model="any", base_url=f"{served.url}/v1", api_key="unused", use_responses_api=responses)
        assert SHOWN in model.invoke(QUOTED).text and SHOWN in "".join(chunk.text for chunk in model.stream(QUOTED))
    found = from_the_docs("LangChainRetriever", served.url).invoke(QUOTED)[0]
    assert (found.page_content, found.metadata["source"]) == (tiny.DOCUMENTS["Quill"], "quill")


@pytest.mark.slow
def test_llama_index(served):
    from llama_index.llms.openai_like import OpenAILike

    model = OpenAILike(model="any", api_base=f"{served.url}/v1", api_key="unused", is_chat_model=True)
    assert SHOWN in model.complete(QUOTED).text and SHOWN in [*model.stream_complete(QUOTED)][-1].text
    found = from_the_docs("LlamaIndexRetriever", served.url).retrieve(QUOTED)[0]
    assert (found.text, found.metadata["source"]) == (tiny.DOCUMENTS["Quill"], "quill")


@pytest.mark.slow
def test_mcp_through_the_sdks_client(served):
    import mcp

    words = ["-m", "ring_jax", "mcp", served.run, "--base", served.run.with_name("base"), "--always-search"]
    command = mcp.StdioServerParameters(command=sys.executable, args=[*map(str, words)], env=dict(os.environ))

    async def session():
        async with mcp.Client(command) as agent:
            calls = (
                ("search", {"question": QUOTED, "top": 1}),
                ("ask", {"question": QUOTED}),
                ("ask", {"question": " "}),
            )
            return await agent.list_tools(), *[await agent.call_tool(*call) for call in calls]

    listed, found, answer, mistake = asyncio.run(session())
    assert [tool.name for tool in listed.tools] == ["search", "ask"]
    assert [one["content"] for one in found.structured_content["passages"]] == [tiny.DOCUMENTS["Quill"]]
    assert answer.structured_content["answer"] == served.ring.ask(QUOTED).answer
    assert mistake.is_error and "empty" in mistake.content[0].text
