// Whether the server answers and accepts our key, and what it serves.
import { $, notify } from "./dom.js";
import { Unreachable, hasKey, json, useKey } from "./server.js";

const RETRY_MS = 1500;
let retrying = null;

// `chat` is false for a base model, which continues each message instead.
export const model = {
  chat: true,
  context: Infinity,
  sampling: { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05 }, // unless it recommends others
};

// On success the document gets a "connected" event, with the answer of /activity.
export async function connect() {
  clearTimeout(retrying);
  try {
    const activity = await json("activity");
    Object.assign(model, { chat: activity.chat, context: activity.context });
    Object.assign(model.sampling, activity.sampling);
    $("model").textContent = activity.model;
    notify(model.chat ? "" : "This model has no chat template, so it continues your text.");
    if (!$("unlock").hidden) $("prompt").focus();
    $("unlock").hidden = true;
    document.dispatchEvent(new CustomEvent("connected", { detail: activity }));
  } catch (error) {
    if (!reportTrouble(error)) notify(error.message);
  }
}

// Returns false for an error that concerns only one request.
export function reportTrouble(error) {
  if (error instanceof Unreachable) {
    notify(error.message);
    clearTimeout(retrying);
    retrying = setTimeout(connect, RETRY_MS);
    return true;
  }
  if (error.status !== 401) return false;
  notify(hasKey() ? "That API key is wrong." : "This server needs an API key.");
  $("unlock").hidden = false;
  $("key").focus();
  $("key").select();
  return true;
}

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey($("key").value);
  connect();
});
