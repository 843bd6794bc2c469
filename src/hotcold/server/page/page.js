// The chat page's controls, and the one chat that is open.
//
// Each change goes to the storage at once, and the chat is read again when another tab changes it.
import { listChats } from "./chat_list.js";
import * as chats from "./chats.js";
import { connect, pickedModel, stayConnected } from "./connection.js";
import { showChat, showGrowth } from "./conversation.js";
import { $, ignoreSecondClick, notify } from "./dom.js";
import { confirmPick, pick, tabHasPicked } from "./picker.js";
import { Turn } from "./turn.js";
import { watchWriters } from "./writers.js";

const touchScreen = matchMedia("(pointer: coarse)");
let chat;
let turn = null; // while this tab waits for a reply, or receives one

function open(id, { keepPick = false } = {}) {
  stop();
  notify("chat", "");
  chat = chats.load(id);
  chats.rememberOpen(id);
  if (!keepPick) pick(chats.lastModel(chat.exchanges));
  show();
}

function refresh() {
  if (chats.isDeleted(chat.id)) {
    leaveDeletedChat();
    return;
  }
  chat = chats.load(chat.id);
  if (turn?.begun) {
    const index = chat.exchanges.findIndex(({ id }) => id === turn.exchange.id);
    if (index >= 0) chat.exchanges[index] = turn.exchange; // which is ahead of its saved copy
    else turn.discard(); // another tab has replaced it
  }
  show();
}

// Unsent text moves to a new chat, unless it is all that was deleted.
function leaveDeletedChat() {
  const unsent = chat.exchanges.length ? joined(chat.edit?.text, chat.draft) : "";
  chat = chats.load(chats.newChat(chat, unsent));
  turn?.discard();
  open(chat.id);
  notify("chat", "The chat was deleted in another tab.");
}

const joined = (...texts) => texts.filter(Boolean).join("\n\n");
const fromPlace = (place) => chat.exchanges.filter((exchange) => exchange.place >= place);
const beingEdited = () => (chat.edit ? fromPlace(chat.edit.place) : []);

function show() {
  const waiting = turn !== null && !turn.begun;
  document.body.classList.toggle("running", turn !== null);
  $("log").ariaBusy = String(turn !== null);
  $("action").textContent = turn ? "Stop" : "Send";
  const status = turn?.loading ? `Loading ${turn.model.name}…` : "Waiting for the new reply…";
  if ($("waiting").textContent !== status) $("waiting").textContent = status;
  $("waiting").hidden = !waiting && !turn?.loading;
  $("editing").hidden = !chat.edit || waiting;
  $("prompt").readOnly = waiting && chat.edit !== null;
  showChat(chat.exchanges, waiting ? turn.replaced : beingEdited());
  showDraft();
  showSettings();
}

function showDraft() {
  const box = $("prompt");
  const text = chat.edit?.text ?? chat.draft;
  if (box.value !== text) box.value = text;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
}

function showSettings() {
  if ($("system").value !== chat.system) $("system").value = chat.system;
  $("temperature").value = $("degrees").value = chat.temperature ?? pickedModel.sampling.temperature;
}

function showList() {
  listChats(chat.id, { choose: (id) => id !== chat.id && open(id), remove });
}

function change(fields) {
  chats.saveFields(chat.id, fields);
  Object.assign(chat, fields);
  show();
}

function remove(id) {
  if (id === chat.id) open(chats.newChat(chat));
  chats.deleteChat(id);
  showList();
}

function stop() {
  turn?.finish("stopped");
}

function ask(question, { replaced, first, needsRoom = false, began = refresh }) {
  function ended() {
    turn = null;
    refresh();
  }

  notify("chat", "");
  if (!$("unlock").hidden) connect(); // it may have come back without a key
  confirmPick();
  const listeners = { began, grew: showGrowth, loadingChanged: show, ended };
  turn = new Turn(chat, question, { replaced, first }, listeners);
  turn.run(needsRoom);
  show();
}

function send() {
  const question = $("prompt").value;
  if (turn || !question.trim()) return;
  function began() {
    // While an edit waited for its reply, another tab may have changed the text.
    if (chat.edit?.text === question) change({ edit: null });
    else if (chat.draft === question) change({ draft: "" });
    refresh();
  }

  ask(question, { replaced: beingEdited(), began });
}

function regenerate() {
  const last = chat.exchanges.at(-1);
  ask(last.question, { replaced: [last], first: last.first, needsRoom: last.end === "length" });
}

function edit(id) {
  const { place, question } = chat.exchanges.find((exchange) => exchange.id === id);
  // What was typed for another edit is kept, below this message.
  const untouched = chat.edit?.text === beingEdited()[0]?.question;
  const typed = untouched ? "" : chat.edit?.text;
  const text = chat.edit?.place === place ? chat.edit.text : joined(question, typed);
  change({ edit: { place, text } });
  $("prompt").focus();
}

addEventListener("click", ignoreSecondClick, { capture: true });
document.addEventListener("connected", showSettings);
addEventListener("resize", showDraft);
addEventListener("pagehide", () => turn?.finish("cut"));
addEventListener("pageshow", refresh); // Back can restore a page that has missed changes
$("action").addEventListener("click", () => {
  if (turn) stop();
  else send();
  $("prompt").focus();
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") stop();
  if (event.key !== "Enter" || event.shiftKey) return;
  if (touchScreen.matches) return; // a phone has no other way to start a line
  event.preventDefault();
  send();
});
$("prompt").addEventListener("input", ({ target }) => {
  change(chat.edit ? { edit: { ...chat.edit, text: target.value } } : { draft: target.value });
});
$("system").addEventListener("input", ({ target }) => change({ system: target.value }));
$("temperature").addEventListener("input", ({ target }) => {
  change({ temperature: target.valueAsNumber });
});
$("log").addEventListener("click", ({ target, detail: clicks }) => {
  if (target.matches(".edit")) edit(target.closest("article").dataset.id);
  if (!target.matches(".again")) return;
  regenerate();
  // The button is gone. After a tap, though, the focus would bring up the phone's keyboard.
  if (clicks === 0 || !touchScreen.matches) $("prompt").focus();
});
$("cancel").addEventListener("click", () => {
  change({ edit: null });
  $("prompt").focus();
});
$("new").addEventListener("click", () => {
  open(chats.newChat(chat));
  $("prompt").focus();
});
$("chats").addEventListener("beforetoggle", showList);
chats.onChangeInAnotherTab((id) => {
  if (id === null || id === chat.id) refresh();
  if ($("chats").matches(":popover-open")) showList();
});
watchWriters({
  own: () => turn?.exchange.id,
  unfinished: () => chat.exchanges.filter(({ end }) => end === null).map(({ id }) => id),
  changed: show,
});

open(chats.lastOpen(), { keepPick: tabHasPicked() });
chats.tidy(chat.id);
stayConnected();
