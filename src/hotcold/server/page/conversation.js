// Draws the open chat. Apart from markdown.js, text only ever becomes text nodes.
import { $, copy, element, patchText } from "./dom.js";
import { MarkdownView } from "./markdown.js";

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
  constructor(exchange) {
    this.exchange = exchange;
    this.article = $("log").appendChild($("exchange").content.firstElementChild.cloneNode(true));
    this.part(".user").textContent = exchange.question;
    this.thought = this.part(".thinking div").appendChild(new Text());
    this.markdown = new MarkdownView(this.part(".assistant"));
    this.part(".copy-reply").onclick = ({ target }) => copy(exchange.answer, target);
    this.update();
  }

  part(selector) {
    return this.article.querySelector(selector);
  }

  update() {
    const { answer, reasoning, end, problem } = this.exchange;
    this.markdown.show(answer, end !== null);
    patchText(this.thought, reasoning);
    this.part(".thinking").hidden = !reasoning.trim();
    this.part("summary").textContent = answer || end ? "Thought" : "Thinking…";
    this.part(".ending").textContent = `${ENDINGS[end] ?? ""} ${problem}`.trim();
    this.part(".copy-reply").hidden = !answer;
    const failed = end === "cut" || end === "refused";
    this.part(".again").textContent = failed ? "Retry" : "Regenerate";
    this.part(".again").classList.toggle("retry", failed);
  }
}

// Draws what is new, and updates the last exchange, which alone can change.
export function showChat(chat) {
  let same = 0;
  while (same < views.length && views[same].exchange === chat.exchanges[same]) same++;
  for (const view of views.splice(same)) view.article.remove();
  if (same === chat.exchanges.length) views.at(-1)?.update();
  else following = true;
  views.push(...chat.exchanges.slice(same).map((exchange) => new ExchangeView(exchange)));
  const firstSeen = chat.first ? views[chat.first]?.article : null;
  if (!firstSeen) dropped.remove();
  else if (dropped.nextSibling !== firstSeen) firstSeen.before(dropped);
}

$("log").addEventListener("click", ({ target }) => {
  if (target.matches(".copy-code")) copy(target.previousSibling.textContent, target);
});

// Replies that were shown as plain text while the server was away or locked.
document.addEventListener("connected", () => {
  for (const view of views) if (view.part(".plain")) view.update();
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
