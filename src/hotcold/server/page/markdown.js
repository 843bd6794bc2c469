// Shows a growing text as Markdown. The server renders and sanitises it: see markdown.py.
import { element, patch } from "./dom.js";
import { json } from "./server.js";

const PAUSE_MS = 80; // between renderings of one reply

export class MarkdownView {
  #text = "";
  #finished = false;
  #busy = false;
  #stale = false;
  #settled = { html: "", lines: 0 }; // the beginning, which need not be sent again

  constructor(container) {
    this.container = container;
  }

  show(text, finished) {
    if (finished && !this.container.hasChildNodes() && text) this.#draw("", text);
    this.#text = text;
    this.#finished = finished;
    this.#stale = true;
    if (text && !this.#busy) this.#catchUp();
  }

  async #catchUp() {
    this.#busy = true;
    while (this.#stale && this.container.isConnected) {
      this.#stale = false;
      await this.#render();
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
    this.#busy = false;
  }

  async #render() {
    const after = ({ lines }) => this.#text.split(/\r\n?|\n/).slice(lines).join("\n");
    // At the end all is rendered once more, since a link's target can come after the link.
    const start = this.#finished ? { html: "", lines: 0 } : this.#settled;
    try {
      const { settled, lines, open } = await json("markdown", { text: after(start) });
      this.#settled = { html: start.html + settled, lines: start.lines + lines };
      this.#draw(this.#settled.html + open, "");
    } catch {
      this.#draw(this.#settled.html, after(this.#settled)); // the reply reports its own errors
    }
  }

  #draw(html, plainText) {
    const { content } = element("template", { innerHTML: html });
    for (const block of content.querySelectorAll("pre")) {
      const wrapper = wrap(block, "code");
      wrapper.dataset.language = block.firstChild.className.replace("language-", "");
      wrapper.append(element("button", { className: "copy-code" }, "Copy"));
    }
    for (const table of content.querySelectorAll("table")) wrap(table, "table");
    if (plainText) content.append(element("p", { className: "plain" }, plainText));
    patch(this.container, content);
  }
}

function wrap(node, className) {
  const wrapper = element("div", { className });
  node.replaceWith(wrapper);
  wrapper.append(node);
  return wrapper;
}
