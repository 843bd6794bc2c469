// Draws the open chat. Apart from markdown.js, text only ever becomes text nodes.
import { $, copy, element, patchText } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { isAbandoned } from "./writers.js";

const ENDINGS = {
  length: "The reply reached its limit.",
  stopped: "Stopped.",
  cut: "The reply was cut off.",
  refused: "",
};
const dropped = element(
  "p",
  { id: "dropped", className: "hint" },
  "The context was full, so the model no longer sees the messages above.",
);
let views = [];

class ExchangeView {
  #shown = [];

  constructor(exchange) {
    this.exchange = exchange;
    this.article = $("exchange").content.firstElementChild.cloneNode(true);
    this.article.dataset.id = exchange.id;
    this.part(".user").textContent = exchange.question;
    this.author = this.part(".author").appendChild(new Text());
    this.thought = this.part(".thinking div").appendChild(new Text());
    this.markdown = new MarkdownView(this.part(".assistant"));
    this.part(".copy-reply").onclick = ({ target }) => copy(this.exchange.answer, target);
  }

  part(selector) {
    return this.article.querySelector(selector);
  }

  update({ force = false } = {}) {
    const { id, model = "", answer, reasoning, problem } = this.exchange;
    const end = this.exchange.end ?? (isAbandoned(id) ? "cut" : null);
    const state = [model, answer, reasoning, end, problem];
    if (!force && state.every((value, index) => value === this.#shown[index])) return;
    this.#shown = state;
    this.article.classList.toggle("unfinished", end === null);
    patchText(this.author, model);
    this.markdown.show(answer, end !== null);
    patchText(this.thought, reasoning);
    this.part(".thinking").hidden = !reasoning.trim();
    this.part("summary").textContent = answer || end ? "Thought" : "Thinking…";
    const neverBegan = problem && !answer && !reasoning; // as when its model failed to load
    const ending = neverBegan ? "" : (ENDINGS[end] ?? "");
    this.part(".ending").textContent = `${ending} ${problem}`.trim();
    this.part(".copy-reply").hidden = !answer;
    const failed = end === "cut" || end === "refused";
    this.part(".again").textContent = failed ? "Retry" : "Regenerate";
    this.part(".again").classList.toggle("retry", failed);
  }
}

// `leaving` are those of the exchanges that a new reply is to replace.
export function showChat(exchanges, leaving) {
  const before = new Map(views.map((view) => [view.exchange.id, view]));
  views = exchanges.map((exchange) => before.get(exchange.id) ?? new ExchangeView(exchange));
  for (const view of before.values()) if (!views.includes(view)) view.article.remove();
  views.forEach((view, index) => {
    view.exchange = exchanges[index];
    if (!view.article.isConnected) {
      if (index === 0) $("log").prepend(view.article);
      else views[index - 1].article.after(view.article);
      following = true;
    }
    view.article.classList.toggle("leaving", leaving.some(({ id }) => id === view.exchange.id));
    const label = view === views.at(-1) ? "Edit message" : "Edit from here";
    if (view.part(".edit").textContent !== label) view.part(".edit").textContent = label;
  });
  showGrowth();
}

// Draws the changes within the exchanges that are shown.
export function showGrowth() {
  for (const view of views) view.update();
  const firstSeen = views.find(({ exchange }) => exchange.place >= views.at(-1).exchange.first);
  if (!firstSeen || firstSeen === views[0]) dropped.remove();
  else if (dropped.nextSibling !== firstSeen.article) firstSeen.article.before(dropped);
}

$("log").addEventListener("click", ({ target }) => {
  if (target.matches(".copy-code")) copy(target.previousSibling.textContent, target);
});

// Replies that were shown as plain text while the server was away or locked.
document.addEventListener("connected", () => {
  for (const view of views) if (view.part(".plain")) view.update({ force: true });
});

// The view follows a growing reply, unless the reader has scrolled up or selected some of it.
let following = true;
let lastTop = 0;
$("scroller").addEventListener("scroll", ({ target }) => {
  if (target.scrollHeight - target.scrollTop - target.clientHeight < 8) following = true;
  else if (target.scrollTop < lastTop) following = false;
  lastTop = target.scrollTop;
});
$("log").addEventListener("click", ({ target }) => {
  if (target.matches("summary")) following = false;
});
const resizing = new ResizeObserver(() => {
  const selection = getSelection();
  const selecting = !selection.isCollapsed && $("log").contains(selection.anchorNode);
  if (following && !selecting) $("scroller").scrollTop = $("scroller").scrollHeight;
});
resizing.observe($("log"));
resizing.observe($("scroller"));
