// Whether the server answers and accepts our key, and what it serves.
import { $, notify } from "./dom.js";
import { showModels, wanted } from "./picker.js";
import { Unreachable, activityOf, hasKey, useKey } from "./server.js";

const CHECK_EVERY_MS = 1500;
const SAMPLING = { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05 }; // or what it recommends
let known = null; // what the server said of the picked model; null while there is trouble

// From an answer of /activity. `chat` is false for a base model, which continues each message.
export function describe({ model: name, chat, context, sampling }) {
  return { name, chat, context, sampling: { ...SAMPLING, ...sampling } };
}

export let pickedModel = describe({});

function remarkOn({ name, chat, context }) {
  if (name === null) return "This server has no model to chat with.";
  if (context === 0) return "The server cannot read this model's file.";
  return chat ? "" : "This model has no chat template, so it continues your text.";
}

// A server can stop, and come back with other models, without a request of ours failing.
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
  const asked = wanted;
  try {
    const activity = await activityOf(asked);
    if (asked !== wanted) return; // a later request is about the new choice
    showModels(activity.models);
    const model = describe(activity);
    if (JSON.stringify(model) === known) return;
    known = JSON.stringify(model);
    pickedModel = model;
    notify("server", remarkOn(model));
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

document.addEventListener("picked", connect);
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey($("key").value);
  connect();
});
