// Which of the server's models this tab asks. Picking one loads nothing; only a message does.
import { $ } from "./dom.js";
import { allTabs, thisTab } from "./storage.js";

const KEY = "hotcold.model"; // this tab's is for a reload, and that of all tabs for a new one
let names = []; // the server's language models

// Null before the first choice. It outlasts a server that lacks it, and that one's first model
// stands in meanwhile.
export let wanted = thisTab.get(KEY) ?? allTabs.get(KEY);

export const tabHasPicked = () => thisTab.get(KEY) !== null;
const shown = () => (names.includes(wanted) ? wanted : names[0]);

// After a change, the document gets a "picked" event.
export function pick(name) {
  if (!name) return;
  const changed = name !== wanted;
  wanted = name;
  for (const store of [thisTab, allTabs]) store.set(KEY, name);
  showName();
  if (changed) document.dispatchEvent(new Event("picked"));
}

// Sending a message to a model that stood in makes it the choice.
export const confirmPick = () => pick(shown());

export function showModels(models) {
  if (JSON.stringify(models) === JSON.stringify(names)) return; // or an open menu would close
  names = models;
  $("picker").replaceChildren(...names.map((name) => new Option(labelOf(name), name)));
  $("picking").hidden = names.length < 2;
  $("model").hidden = names.length >= 2;
  showName();
}

// A phone has room for little more than "OWNER/", so that is left out unless it is needed.
function labelOf(name) {
  const ending = (text) => text.replace(/^[\w.-]+\/(?=.)/, "");
  const alike = names.filter((other) => ending(other) === ending(name));
  return alike.length > 1 ? name : ending(name);
}

function showName() {
  const name = shown() ?? "";
  $("picker").value = $("picker").title = $("model").textContent = $("model").title = name;
}

$("picker").addEventListener("change", ({ target }) => pick(target.value));
