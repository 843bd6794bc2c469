// Storage format 1, in which one entry holds a whole chat:
//   hotcold.chat.CHAT  { id, updated, system, temperature, draft, exchanges, first }
//
// These entries are read in place and never rewritten. A copy might not fit in the storage, and a
// tab with the page of that release may still be open and writing them.
import { readJson } from "./storage.js";

export const WHOLE = "hotcold.chat.";

// Tells a value from the one that such a tab puts in its place. This is 32-bit FNV-1a.
export function fingerprint(value) {
  const text = JSON.stringify(value ?? null);
  let hash = 0x811c9dc5;
  for (let i = 0; i < text.length; i++) hash = Math.imul(hash ^ text.charCodeAt(i), 0x01000193);
  return (hash >>> 0).toString(36);
}

// Its exchanges get the fields that format 2 adds. Null if there is no such entry.
export function readWhole(id) {
  const chat = readJson(WHOLE + id);
  if (!Array.isArray(chat?.exchanges)) return null;
  const exchanges = chat.exchanges.map((exchange, place) => ({
    ...exchange,
    id: `${place}-${fingerprint([exchange.question, exchange.answer])}`,
    place,
    first: place >= chat.first ? chat.first : 0,
    replaces: [],
    end: exchange.end ?? "cut", // that page cannot be asked whether it is still writing
  }));
  return { ...chat, exchanges };
}
