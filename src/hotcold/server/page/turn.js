// One question that this tab has asked, from its request to the end of its reply.
import { clearUsage, showLateUsage, watchActivity } from "./activity.js";
import { lastModel, newExchange, saveExchange } from "./chats.js";
import { describe, reportTrouble } from "./connection.js";
import { countUsage } from "./context.js";
import { notify } from "./dom.js";
import { wanted } from "./picker.js";
import { streamReply } from "./reply.js";
import { activityOf } from "./server.js";

const SAVE_EVERY_MS = 200; // while the reply grows, for other tabs and in case of a crash
const CHECK_LOADING_MS = 500;

const hasText = ({ answer, reasoning }) => Boolean(answer || reasoning);

export class Turn {
  begun = false; // whether it is in the chat. One that replaces others waits for its first text
  loading = false; // whether it waits for its model to load
  model; // the one that was picked when it was asked, once the server has described it
  #chat;
  #earlierModel; // the name of the one whose context decided the exchange's `first`
  #exchanges; // those that it follows, and its own
  #controller = new AbortController();
  #savedAt = -Infinity;
  #saving = null;

  // The listeners are `began`, `grew`, `loadingChanged` and `ended`.
  // `first` overrules where the model's view starts, with that of the exchange that it replaces.
  constructor(chat, question, { replaced, first }, listeners) {
    const history = chat.exchanges.filter((exchange) => !replaced.includes(exchange));
    const previous = history.at(-1);
    const next = previous ? previous.place + 1 : 0;
    this.exchange = newExchange(question, {
      place: replaced[0]?.place ?? next,
      first: first ?? previous?.first ?? 0,
      replaced,
    });
    this.replaced = replaced;
    this.listeners = listeners;
    this.#chat = chat;
    this.#earlierModel = lastModel(first === undefined ? history : chat.exchanges);
    this.#exchanges = [...history, this.exchange];
  }

  async run(needsRoom) {
    const { signal } = this.#controller;
    const { question } = this.exchange;
    if (!this.replaced.some((old) => hasText(old) || old.question !== question)) this.#begin();
    clearUsage();
    try {
      const activity = await activityOf(wanted); // the choice may be newer than the last poll
      signal.throwIfAborted();
      const model = (this.model = describe(activity));
      watchActivity(activity, signal);
      this.#watchLoading(activity);
      const { system, temperature } = this.#chat;
      await streamReply({ model, system, temperature, signal }, this.#exchanges, {
        changed: () => this.#grow(),
        needsRoom,
        switched: (this.#earlierModel ?? model.name) !== model.name,
      });
      this.finish("stop", this.begun ? "" : "the model wrote nothing");
    } catch (error) {
      if (signal.aborted) return;
      if (reportTrouble(error)) this.finish("cut");
      else this.finish(error.status < 500 ? "refused" : "cut", error.message);
    }
  }

  // Ends it at once, without waiting for the server.
  finish(end, problem = "") {
    if (this.#controller.signal.aborted) return;
    const { exchange } = this;
    if (exchange.end === null) Object.assign(exchange, { end, problem });
    if (this.begun) this.#save();
    else if (problem) notify("chat", `The chat is unchanged: ${problem}`);
    if (hasText(exchange) && !exchange.tokens) {
      showLateUsage(countUsage({ model: this.model, system: this.#chat.system }, this.#exchanges));
    }
    this.discard();
  }

  // Ends it without saving any more.
  discard() {
    clearTimeout(this.#saving);
    this.#controller.abort();
    this.listeners.ended();
  }

  #begin() {
    this.begun = true;
    this.#save();
    this.listeners.began();
  }

  // Until the server's first event, since even a loaded model may have to make room before it.
  async #watchLoading(activity) {
    while (!this.#controller.signal.aborted && !this.exchange.model) {
      this.#setLoading(activity.loaded === false);
      await new Promise((resolve) => setTimeout(resolve, CHECK_LOADING_MS));
      activity = await activityOf(this.model.name).catch(() => activity);
    }
  }

  #setLoading(loading) {
    if (loading === this.loading) return;
    this.loading = loading;
    this.listeners.loadingChanged();
  }

  #grow() {
    this.#setLoading(false);
    if (!this.begun) {
      if (hasText(this.exchange)) this.#begin();
      return;
    }
    // Not by a timer alone, which the browser delays in a hidden tab.
    const wait = this.#savedAt + SAVE_EVERY_MS - performance.now();
    if (wait <= 0) this.#save();
    else this.#saving ??= setTimeout(() => this.#save(), wait);
    this.listeners.grew();
  }

  #save() {
    clearTimeout(this.#saving);
    this.#saving = null;
    this.#savedAt = performance.now();
    saveExchange(this.#chat.id, this.exchange);
  }
}
