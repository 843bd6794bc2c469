// Whether the server answers and accepts our key, and what it serves.
import { $, notify } from "./dom.js";
import { Unreachable, hasKey, json, useKey } from "./server.js";

const CHECK_EVERY_MS = 1500;
const SAMPLING = { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05 }; // or what it recommends
let known = null; // what the server said of its model; null while there is trouble

// `chat` is false for a base model, which continues each message instead.
export const model = { chat: true, context: Infinity, sampling: SAMPLING };

// A server can stop, and come back with another model, without a request of ours failing.
export async function stayConnected() {
  await connect();
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, CHECK_EVERY_MS));
    // The server would log each request that lacks the key.
    if (!document.hidden && $("unlock").hidden) await connect();
  }
}

// After trouble or a change, the document gets a "connected" event with the answer of /activity.
export async function connect() {
  try {
    const activity = await json("activity");
    const { model: name, chat, context, sampling } = activity;
    const description = JSON.stringify([name, chat, context, sampling]);
    if (description === known) return;
    known = description;
    Object.assign(model, { chat, context, sampling: { ...SAMPLING, ...sampling } });
    $("model").textContent = name;
    notify("server", chat ? "" : "This model has no chat template, so it continues your text.");
    if (!$("unlock").hidden) $("prompt").focus();
    $("unlock").hidden = true;
    document.dispatchEvent(new CustomEvent("connected", { detail: activity }));
  } catch (error) {
    known = null;
    if (!reportTrouble(error)) notify("server", error.message);
  }
}

// Returns false for an error that concerns only one request.
export function reportTrouble(error) {
  if (error instanceof Unreachable) {
    notify("server", error.message);
  } else if (error.status === 401) {
    notify("server", hasKey() ? "That API key is wrong." : "This server needs an API key.");
    $("unlock").hidden = false;
    $("key").focus();
    $("key").select();
  } else {
    return false;
  }
  known = null;
  return true;
}

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey($("key").value);
  connect();
});
