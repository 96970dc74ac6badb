// The chat. Whatever comes from a document or a user enters the page as a text node, never as markup.

const byId = (id) => document.getElementById(id);
let messages = [];
let underWay = null;
let replied = Promise.resolve();

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className, dir: "auto" });
  made.append(...children.filter(Boolean));
  return made;
}

function sourceOf({ verified, source, location }) {
  if (!verified) return element("p", "source warning", "Not verified: this matches no passage, and may be invented.");
  const { file, lines, page, url } = location ?? {};
  const range = lines && (lines[0] === lines[1] ? `line ${lines[0]}` : `lines ${lines[0]} to ${lines[1]}`);
  const where = [source, !`:${source}`.endsWith(`:${file}`) && file, range, page && `page ${page}`].filter(Boolean).join(", ");
  const isLink = /^https?:\/\//i.test(url ?? "");
  const link = isLink ? Object.assign(element("a", "", url), { href: url, target: "_blank", rel: "noopener" }) : url;
  return element("p", "source", element("span", "verified", "Word for word"), ` from ${where}`, url && " · ", link);
}

function passage(found, span) {
  const characters = [...found.content]; // A span counts code points, where a string's indices count UTF-16 units.
  const part = (start, end) => characters.slice(start, end).join("");
  const text = span ? [part(0, span[0]), element("mark", "", part(...span)), part(span[1])] : [found.content];
  const title = found.title && element("figcaption", "", found.title);
  return element("figure", "", title, element("blockquote", "", ...text), sourceOf(found));
}

function grounds(about) {
  const cited = about.citations.filter((one) => one.content !== about.evidence.content);
  const others = [about.nearest, ...about.candidates].filter(Boolean);
  const label = `${about.evidence ? "Other candidates" : "Nearest passages"} (${others.length})`;
  return [
    about.evidence && passage({ ...about, ...about.evidence }, about.span),
    ...cited.map((one) => passage(one)),
    others.length && element("details", "", element("summary", "", label), ...others.map((one) => passage(one))),
  ].filter(Boolean);
}

async function call(path, options = {}) {
  const key = byId("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  byId("unlock").hidden = response.status !== 401;
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(response.status === 401 ? "Enter the API key below." : body?.error?.message ?? response.statusText);
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The reply broke off.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      yield JSON.parse(event.slice("data: ".length));
    }
  }
}

async function ask(question) {
  const [answer, below] = [element("p", "answer"), element("div", "")];
  const reply = Object.assign(element("section", "reply", answer, below), { ariaBusy: "true" });
  const show = () => reply.scrollIntoView({ block: "nearest" });
  byId("welcome").hidden = true;
  byId("chat").append(element("p", "question", question), reply);
  byId("send").textContent = "Stop";
  show();
  const [chat, turn] = [messages, { role: "user", content: question }];
  const keep = () => chat.push(turn, { role: "assistant", content: answer.textContent });
  underWay = new AbortController();
  try {
    const body = JSON.stringify({ messages: [...chat.slice(-16), turn], stream: true });
    const response = await call("v1/chat/completions", { method: "POST", body, signal: underWay.signal });
    for await (const chunk of chunks(response)) {
      if (chunk.error) throw new Error(chunk.error.message);
      answer.textContent += chunk.choices[0].delta.content ?? "";
      if ("evidence" in chunk) below.replaceChildren(...grounds(chunk));
      show();
    }
    keep();
  } catch (error) {
    const stopped = error.name === "AbortError";
    below.append(element("p", stopped ? "note" : "note warning", stopped ? "Stopped." : error.message));
    if (stopped) keep();
    else byId("question").value ||= question;
  } finally {
    [underWay, reply.ariaBusy, byId("send").textContent] = [null, "false", "Ask"];
    show();
  }
}

async function nameTheModel() {
  const response = await call("v1/models").catch(() => null);
  if (response) byId("model").textContent = (await response.json()).data[0].id;
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = byId("question").value.trim();
  underWay?.abort();
  byId("question").value = "";
  if (question) replied = replied.then(() => ask(question));
});
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  nameTheModel();
});
byId("clear").addEventListener("click", () => {
  underWay?.abort();
  messages = [];
  byId("chat").replaceChildren(Object.assign(byId("welcome"), { hidden: false }));
  byId("question").focus();
});
nameTheModel();
