// Draws a reply. A document's text enters as text nodes, or as the server's HTML, in which it has been escaped.

const GENERAL = "Not from the documents: ";

export function element(tag, className, ...children) {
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
  return element("p", "source", `Passage from ${where}`, url && " · ", link);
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

export function button(label, onclick) {
  return Object.assign(element("button", "", label), { type: "button", onclick });
}

function copyButton(code) {
  const made = button("Copy code", async () => {
    // Browsers offer the clipboard only to https and localhost. Elsewhere the code is left selected.
    getSelection().selectAllChildren(code);
    const copied = await navigator.clipboard?.writeText(code.textContent.trimEnd()).then(() => true, () => false);
    made.textContent = copied ? "Copied" : "Selected";
  });
  return made;
}

// A turn has the `text` so far, the last chunk that said what it is `about`, and perhaps how it ended.
export function draw(reply, { text, about, finish, stopped, failure }) {
  const isGeneral = !about?.evidence && text.startsWith(GENERAL);
  const answer = element("div", about?.html ? "answer" : "answer plain", isGeneral ? text.slice(GENERAL.length) : text);
  if (about?.html) answer.innerHTML = about.html;
  for (const code of answer.querySelectorAll("pre")) code.after(copyButton(code));
  reply.className = isGeneral ? "reply general" : "reply";
  const parts = [
    isGeneral && element("p", "warning", "Not from the documents. The model wrote this by itself, and it may be invented."),
    answer,
    finish === "length" && element("p", "note", "Cut off: the reply reached its length limit."),
    about?.evidence && element("p", "note", "The model can pick the wrong passage, or misread it. Check below."),
    ...(about ? grounds(about) : []),
    stopped && element("p", "note", "Stopped."),
    failure && element("p", "note warning", failure),
  ];
  reply.replaceChildren(...parts.filter(Boolean));
}
