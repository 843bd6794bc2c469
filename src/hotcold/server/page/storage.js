// The browser's storage. What it will not take, when full or turned off, is kept in this tab.
import { notify } from "./dom.js";

const NOT_SAVED =
  "The browser's storage is full or turned off, so your latest changes are only in this tab. " +
  "Deleting chats under Chats makes room.";

class Store {
  #name;
  unsaved = new Map();

  constructor(name) {
    this.#name = name;
  }

  keys() {
    const stored = this.#attempt((area) => Object.keys(area)) ?? [];
    return [...new Set([...stored, ...this.unsaved.keys()])];
  }

  get(key) {
    return this.unsaved.get(key) ?? this.#attempt((area) => area.getItem(key));
  }

  set(key, text) {
    this.unsaved.set(key, text);
    this.flush();
  }

  remove(key) {
    this.unsaved.delete(key);
    this.#attempt((area) => area.removeItem(key));
  }

  flush() {
    for (const [key, text] of this.unsaved) {
      this.#attempt((area) => {
        area.setItem(key, text);
        this.unsaved.delete(key);
      });
    }
    notify("storage", allTabs.unsaved.size ? NOT_SAVED : "");
  }

  // Where storage is turned off, even reading `window.localStorage` throws.
  #attempt(action) {
    try {
      return action(window[this.#name]);
    } catch {
      return null;
    }
  }
}

export const allTabs = new Store("localStorage");
export const thisTab = new Store("sessionStorage");

// Null for an entry that is absent or damaged.
export function readJson(key) {
  try {
    return JSON.parse(allTabs.get(key));
  } catch {
    return null;
  }
}

addEventListener("beforeunload", (event) => {
  if (allTabs.unsaved.size) event.preventDefault(); // the browser then asks before it leaves
});
