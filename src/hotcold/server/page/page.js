// The chat page's controls, and the one chat that is open.
import { watchActivity } from "./activity.js";
import * as chats from "./chats.js";
import { connect, model, reportTrouble } from "./connection.js";
import { showChat } from "./conversation.js";
import { $, element } from "./dom.js";
import { streamReply } from "./reply.js";

let chat;
let running = null; // the AbortController of the reply in progress

function open(next) {
  stop();
  if (chat && chat.id !== next.id && chats.isEmpty(chat)) chats.forget(chat);
  chat = next;
  chats.rememberOpen(chat);
  showChat(chat);
  showDraft();
  showSettings();
}

function showDraft() {
  const box = $("prompt");
  if (box.value !== chat.draft) box.value = chat.draft;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
}

function showSettings() {
  if ($("system").value !== chat.system) $("system").value = chat.system;
  $("temperature").value = $("degrees").value = chat.temperature ?? model.sampling.temperature;
}

function change(fields) {
  chats.save(Object.assign(chat, fields));
  showDraft();
  showSettings();
}

function setRunning(controller) {
  running = controller;
  document.body.classList.toggle("running", running !== null);
  $("log").ariaBusy = String(running !== null);
  $("action").textContent = running ? "Stop" : "Send";
}

// Ends the reply in progress at once, without waiting for the server.
function finish(end, problem = "") {
  const exchange = chat.exchanges.at(-1);
  if (exchange.end === null) Object.assign(exchange, { end, problem });
  running.abort();
  setRunning(null);
  chats.save(chat);
  showChat(chat);
}

function stop() {
  if (running) finish("stopped");
}

async function ask(question, needsRoom = false) {
  chat.exchanges.push(chats.newExchange(question));
  setRunning(new AbortController());
  const { signal } = running;
  chats.save(chat);
  showChat(chat);
  watchActivity(signal);
  try {
    await streamReply(chat, signal, () => showChat(chat), needsRoom);
    if (!signal.aborted) finish("stop");
  } catch (error) {
    if (signal.aborted) return;
    if (reportTrouble(error)) finish("cut");
    else finish(error.status < 500 ? "refused" : "cut", error.message);
  }
}

function send() {
  const question = chat.draft;
  if (running || !question.trim()) return;
  change({ draft: "" });
  ask(question);
}

function regenerate() {
  const { question, end } = chat.exchanges.pop();
  ask(question, end === "length");
}

function editLastMessage() {
  const { question } = chat.exchanges.pop();
  change({ draft: [question, chat.draft].filter(Boolean).join("\n\n") });
  showChat(chat);
  $("prompt").focus();
}

function listChats() {
  const saved = chats.savedChats().filter((other) => !chats.isEmpty(other));
  $("saved").replaceChildren(...saved.map(chatRow));
}

function chatRow(other) {
  const name = (other.exchanges[0]?.question ?? other.draft).slice(0, 80);
  const ariaCurrent = String(other.id === chat.id);
  const title = element("button", { className: "title", ariaCurrent }, name);
  const remove = element("button", {}, "Delete");
  title.onclick = () => {
    if (other.id !== chat.id) open(chats.load(other.id) ?? other);
    $("chats").hidePopover();
  };
  remove.onclick = () => {
    if (!confirm(`Delete the chat "${name}"?`)) return;
    if (other.id === chat.id) open(chats.newChat(chat));
    chats.forget(other);
    listChats();
  };
  return element("li", {}, title, remove);
}

// A click changes what lies under the pointer, so the second of a double click must not count.
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.matches("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", ignoreSecondClick, { capture: true });
document.addEventListener("connected", showSettings);
addEventListener("resize", showDraft);
addEventListener("pagehide", () => running && chats.save(chat));
$("action").addEventListener("click", () => {
  if (running) stop();
  else send();
  $("prompt").focus();
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") stop();
  if (event.key !== "Enter" || event.shiftKey) return;
  if (matchMedia("(pointer: coarse)").matches) return; // a phone has no other way to start a line
  event.preventDefault();
  send();
});
$("prompt").addEventListener("input", ({ target }) => change({ draft: target.value }));
$("system").addEventListener("input", ({ target }) => change({ system: target.value }));
$("temperature").addEventListener("input", ({ target }) => {
  change({ temperature: target.valueAsNumber });
});
$("log").addEventListener("click", ({ target }) => {
  if (target.matches(".again")) regenerate();
  if (target.matches(".edit")) editLastMessage();
});
$("new").addEventListener("click", () => {
  open(chats.newChat(chat));
  chats.save(chat);
  $("prompt").focus();
});
$("chats").addEventListener("beforetoggle", listChats);
chats.onChangeInAnotherTab((id) => {
  if (id === chat.id && !running) open(chats.load(id) ?? chats.newChat(chat));
});

open(chats.lastOpen());
connect();
