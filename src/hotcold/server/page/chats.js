// Chats in the browser's storage, in format 2.
//
// Tabs cannot lock the storage, so no entry is ever read, changed and written back. Each part of
// a chat is an entry of its own, and only the tab that made an exchange writes it.
//
//   hotcold.2.CHAT.exchange.ID  see `newExchange`
//   hotcold.2.CHAT.FIELD        { value, over }, for each of FIELDS
//   hotcold.2.CHAT.updated      the time of the last change, in milliseconds
//   hotcold.2.CHAT.deleted      stays for good, so that no tab can bring the chat back
//
// They lie over the chat's entry in format 1, if it has one. `over` is the fingerprint of the
// field there, so that a later change to that entry shows through.
import { allTabs, readJson, thisTab } from "./storage.js";
import { WHOLE, fingerprint, readWhole } from "./whole_chats.js";

const PARTS = "hotcold.2.";
const OPEN = "hotcold.open"; // the chat of this tab, for a reload
const KEEP_EMPTY_MS = 30 * 24 * 3600 * 1000;

// With their defaults. `edit` is { place, text } while an earlier message is being rewritten.
const FIELDS = { system: "", temperature: null, draft: "", edit: null };

const keyOf = (id, part) => `${PARTS}${id}.${part}`;

// crypto.randomUUID is absent from a page that comes over plain HTTP from another machine.
const newId = () => `${Date.now()}-${crypto.getRandomValues(new Uint32Array(1))[0].toString(36)}`;

function chatOf(key) {
  if (key.startsWith(WHOLE)) return key.slice(WHOLE.length);
  return key.startsWith(PARTS) ? key.slice(PARTS.length).split(".")[0] : null;
}

export function newExchange(question, { place, first, replaced }) {
  return {
    id: newId(),
    place, // in the chat, from 0. Two tabs that send at once take the same one
    first, // the place of the earliest exchange that the model saw for this answer
    replaces: replaced.flatMap((old) => [old.id, ...old.replaces]),
    question,
    model: "", // the name in the server's answer. Exchanges of earlier releases lack the field
    answer: "",
    reasoning: "",
    tokens: 0, // of the context, up to the end of this answer; 0 if the server did not say
    end: null, // once it is over: "stop", "length", "stopped", "cut" or "refused"
    problem: "",
  };
}

export const isEmpty = (chat) => !chat.exchanges.length && !chat.draft && !chat.edit;
export const lastModel = (exchanges) => exchanges.findLast(({ model }) => model)?.model;
export const isDeleted = (id) => allTabs.get(keyOf(id, "deleted")) !== null;

// Returns { id, updated, exchanges } and the FIELDS.
export function load(id, keys = allTabs.keys()) {
  const whole = readWhole(id);
  const chat = { id, updated: Math.max(whole?.updated ?? 0, readJson(keyOf(id, "updated")) ?? 0) };
  for (const [field, byDefault] of Object.entries(FIELDS)) {
    const part = readJson(keyOf(id, field));
    const current = part && (!whole || part.over === fingerprint(whole[field]));
    chat[field] = current ? part.value : (whole?.[field] ?? byDefault);
  }
  const parts = keys.filter((key) => key.startsWith(keyOf(id, "exchange."))).map(readJson);
  const all = [...(whole?.exchanges ?? []), ...parts.filter(Boolean)];
  const replaced = new Set(all.flatMap((exchange) => exchange.replaces));
  chat.exchanges = all
    .filter((exchange) => !replaced.has(exchange.id))
    .sort((a, b) => a.place - b.place || a.id.localeCompare(b.id));
  return chat;
}

function keysByChat() {
  const groups = new Map();
  for (const key of allTabs.keys()) {
    const id = chatOf(key);
    if (!groups.has(id)) groups.set(id, []);
    groups.get(id).push(key);
  }
  groups.delete(null);
  return groups;
}

// The most recent first.
export function savedChats() {
  const living = [...keysByChat()].filter(([id]) => !isDeleted(id));
  return living.map(([id, keys]) => load(id, keys)).sort((a, b) => b.updated - a.updated);
}

function write(id, part, value) {
  if (isDeleted(id)) return;
  allTabs.set(keyOf(id, part), JSON.stringify(value));
  allTabs.set(keyOf(id, "updated"), String(Date.now()));
}

export function saveFields(id, fields) {
  const whole = readJson(WHOLE + id);
  for (const [field, value] of Object.entries(fields)) {
    write(id, field, { value, over: fingerprint(whole?.[field]) });
  }
}

export function saveExchange(id, exchange) {
  const part = `exchange.${exchange.id}`;
  write(id, part, exchange);
  if (allTabs.unsaved.has(keyOf(id, part))) return; // then a reload must find the old ones
  for (const old of exchange.replaces) allTabs.remove(keyOf(id, `exchange.${old}`));
}

// Returns its id.
export function newChat({ system, temperature }, draft = "") {
  const id = newId();
  saveFields(id, { system, temperature, draft });
  return id;
}

function removeContent(id, keys = keysByChat().get(id) ?? []) {
  for (const key of keys) if (key !== keyOf(id, "deleted")) allTabs.remove(key);
  allTabs.flush();
}

export function deleteChat(id) {
  allTabs.set(keyOf(id, "deleted"), "true");
  removeContent(id);
}

export function rememberOpen(id) {
  thisTab.set(OPEN, id);
}

// The id of the chat to show when the page loads.
export function lastOpen() {
  const ids = savedChats().map((chat) => chat.id);
  return ids.find((id) => id === thisTab.get(OPEN)) ?? ids[0] ?? newId();
}

// An empty chat is kept for a while, since another tab may have it open, with its settings.
export function tidy(openId) {
  for (const [id, keys] of keysByChat()) {
    const chat = load(id, keys);
    const abandoned = id !== openId && isEmpty(chat) && Date.now() - chat.updated > KEEP_EMPTY_MS;
    if (isDeleted(id) || (abandoned && !keys.includes(WHOLE + id))) removeContent(id, keys);
  }
}

// The listener gets the id of the chat, or null if it may be any.
export function onChangeInAnotherTab(listener) {
  addEventListener("storage", ({ key, newValue }) => {
    const id = key && chatOf(key);
    if (id && newValue !== null && isDeleted(id)) removeContent(id); // its writer did not know yet
    allTabs.flush(); // there may be room again
    listener(id);
  });
}
