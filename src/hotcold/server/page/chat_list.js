// The menu of saved chats.
import { isEmpty, savedChats } from "./chats.js";
import { $, element } from "./dom.js";

let shown = "";

const nameOf = (chat) => (chat.exchanges[0]?.question ?? chat.edit?.text ?? chat.draft).slice(0, 80);

// `choose` and `remove` get the id of a chat.
export function listChats(openId, { choose, remove }) {
  const saved = savedChats().filter((chat) => !isEmpty(chat));
  const rows = saved.map((chat) => ({ id: chat.id, name: nameOf(chat), open: chat.id === openId }));
  if (JSON.stringify(rows) === shown) return; // or a reply in another tab would disturb a click
  shown = JSON.stringify(rows);

  const buttons = () => [...$("saved").querySelectorAll("button")];
  const focused = buttons().indexOf(document.activeElement);
  $("saved").replaceChildren(...rows.map((row) => chatRow(row, choose, remove)));
  if (focused >= 0) (buttons()[focused] ?? buttons().at(-1) ?? $("prompt")).focus();
}

function chatRow({ id, name, open }, choose, remove) {
  const title = element("button", { className: "title", ariaCurrent: String(open) }, name);
  const button = element("button", {}, "Delete");
  title.onclick = () => {
    choose(id);
    $("chats").hidePopover();
  };
  button.onclick = () => {
    if (confirm(`Delete the chat "${name}"?`)) remove(id);
  };
  return element("li", {}, title, button);
}
