// Chats in the browser's storage. Each has its own entry, so that tabs do not overwrite each other.
//
// A chat is { id, updated, system, temperature, draft, exchanges, first }. The model sees the
// exchanges from number `first` on. An exchange is { question, answer, reasoning, tokens, end,
// problem }, where `end` is null while it runs, then "stop", "length", "stopped", "cut" or "refused".
import { notify } from "./dom.js";

const PREFIX = "hotcold.chat.";
const OPEN = "hotcold.open"; // the chat of this tab, for a reload

export function newChat({ system = "", temperature = null } = {}) {
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  return { id, system, temperature, draft: "", exchanges: [], first: 0 };
}

export function newExchange(question) {
  return { question, answer: "", reasoning: "", tokens: 0, end: null, problem: "" };
}

export const isEmpty = (chat) => !chat.exchanges.length && !chat.draft;

export function load(id) {
  const chat = JSON.parse(localStorage.getItem(PREFIX + id));
  for (const exchange of chat?.exchanges ?? []) exchange.end ??= "cut"; // the page was closed
  return chat;
}

// The most recent first.
export function savedChats() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  return keys.map((key) => load(key.slice(PREFIX.length))).sort((a, b) => b.updated - a.updated);
}

export function save(chat) {
  try {
    localStorage.setItem(PREFIX + chat.id, JSON.stringify({ ...chat, updated: Date.now() }));
  } catch {
    notify("The browser's storage is full, so this chat is not saved. Delete some under Chats.");
  }
}

export function forget(chat) {
  localStorage.removeItem(PREFIX + chat.id);
}

export function rememberOpen(chat) {
  sessionStorage.setItem(OPEN, chat.id);
}

export function lastOpen() {
  return load(sessionStorage.getItem(OPEN)) ?? savedChats()[0] ?? newChat();
}

export function onChangeInAnotherTab(listener) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(PREFIX)) listener(key.slice(PREFIX.length));
  });
}
