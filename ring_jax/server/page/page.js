// The chat. It and the key are kept for as long as the tab is open.

import { button, draw, element } from "./replies.js";

const byId = (id) => document.getElementById(id);
const TURNS_SENT = 8;
let turns = JSON.parse(sessionStorage.turns ?? "[]");
let underWay = null;

function keep() {
  try {
    sessionStorage.turns = JSON.stringify(turns);
  } catch {
    sessionStorage.turns = JSON.stringify(turns.slice(-TURNS_SENT)); // The browser has no room for them all.
  }
}

async function call(path, options = {}) {
  const key = sessionStorage.apiKey;
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  byId("unlock").hidden = response.status !== 401;
  byId("wrong").hidden = !key;
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(response.status === 401 ? "Enter the API key below." : body?.error?.message ?? response.statusText);
}

function inPlainWords(error) {
  return error instanceof TypeError ? "The server cannot be reached. Check that it is running." : error.message;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The reply broke off.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((one) => one.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      yield JSON.parse(event.slice("data: ".length));
    }
  }
}

function added(turn) {
  const [question, reply] = [element("p", "question", turn.question), element("section", "reply")];
  byId("chat").append(question, reply);
  draw(reply, turn);
  return [question, reply];
}

async function ask(question) {
  if (underWay) return;
  const messages = turns.slice(-TURNS_SENT).flatMap((one) => [
    { role: "user", content: one.question },
    { role: "assistant", content: one.text },
  ]);
  const [chat, turn] = [turns, { question, text: "" }];
  const [asked, reply] = added(turn);
  const show = () => {
    draw(reply, turn);
    asked.scrollIntoView({ block: "start" }); // So the top of a long reply stays in sight.
  };
  [underWay, reply.ariaBusy, byId("stop").hidden, byId("send").disabled] = [new AbortController(), "true", false, true];
  show();
  try {
    messages.push({ role: "user", content: question });
    const body = JSON.stringify({ messages, stream: true, bare: true, html: true });
    const response = await call("v1/chat/completions", { method: "POST", body, signal: underWay.signal });
    for await (const chunk of chunks(response)) {
      if (chunk.error) throw new Error(chunk.error.message);
      turn.text += chunk.choices[0].delta.content ?? "";
      turn.finish = chunk.choices[0].finish_reason;
      if ("evidence" in chunk) turn.about = chunk;
      show();
    }
  } catch (error) {
    if (error.name === "AbortError") turn.stopped = true;
    else turn.failure = inPlainWords(error);
  }
  [underWay, reply.ariaBusy, byId("stop").hidden, byId("send").disabled] = [null, "false", true, false];
  show();
  if (!turn.failure) chat.push(turn);
  else reply.append(button("Try again", () => underWay || (asked.remove(), reply.remove(), ask(question))));
  keep();
}

async function welcome() {
  try {
    byId("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    const { documents, titles, questions, error } = await (await call("v1/overview")).json();
    if (error) throw new Error(error.message);
    const count = `${documents.toLocaleString("en")} document${documents === 1 ? "" : "s"}`;
    byId("welcome").replaceChildren(
      element("p", "", `Ask about ${count}${titles.length < documents ? ", such as" : ""}:`),
      element("ul", "", ...titles.map((title) => element("li", "", title))),
      ...questions.map((question) => button(question, () => ask(question))),
    );
  } catch (error) {
    const again = byId("unlock").hidden ? [button("Try again", welcome)] : [];
    byId("welcome").replaceChildren(element("p", "note", inPlainWords(error)), ...again);
  }
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = byId("question").value.trim();
  if (underWay || !question) return;
  byId("question").value = "";
  byId("question").focus();
  ask(question);
});
byId("stop").addEventListener("click", () => underWay?.abort());
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.apiKey = byId("key").value.trim().replace(/[^ -~]/g, "?"); // A header takes no other characters.
  welcome();
});
byId("clear").addEventListener("click", () => {
  underWay?.abort();
  turns = [];
  keep();
  byId("chat").replaceChildren();
  byId("question").focus();
});
turns.map(added).at(-1)?.[0].scrollIntoView({ block: "start" });
welcome();
