// Requests to the server. A failure is an Unreachable, a Refusal, or the reason of its signal.
import { thisTab } from "./storage.js";

const KEY = "hotcold.key"; // kept only as long as the tab

export class Unreachable extends Error {
  message = "The server is not answering.";
}

export class Refusal extends Error {
  constructor(status, error) {
    super(error?.message ?? `The server answered ${status}.`);
    this.status = status;
    this.code = error?.code;
  }
}

export const hasKey = () => thisTab.get(KEY) !== null;

export function useKey(key) {
  // No key has other characters, and a header could not carry them.
  thisTab.set(KEY, key.trim().replace(/[^!-~]/g, "?"));
}

async function orUnreachable(promise, signal) {
  try {
    return await promise;
  } catch {
    signal.throwIfAborted();
    throw new Unreachable();
  }
}

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (hasKey()) headers.Authorization = `Bearer ${thisTab.get(KEY)}`;
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await orUnreachable(fetch(path, options), signal);
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  if (!error && response.status >= 500) throw new Unreachable(); // says a proxy in front of it
  throw new Refusal(response.status, error);
}

// A request that may have to wait for a model to load needs a signal without a time limit.
export async function json(path, body, signal = AbortSignal.timeout(10_000)) {
  try {
    return await (await call(path, body, signal)).json();
  } catch (error) {
    throw error instanceof Refusal ? error : new Unreachable();
  }
}

// Never loads a model. Without a name that it has, the server describes its first. If it has only
// embedding models, `model` is null and most fields are absent.
export async function activityOf(name) {
  return { layers: [], ...(await json(`activity?${new URLSearchParams({ model: name ?? "" })}`)) };
}

export async function* events(path, body, signal) {
  const response = await call(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await orUnreachable(reader.read(), signal);
    if (done) throw new Unreachable();
    const messages = (rest + value).split("\n\n");
    rest = messages.pop();
    for (const message of messages.filter((text) => text.startsWith("data: "))) {
      if (message === "data: [DONE]") return;
      const event = JSON.parse(message.slice("data: ".length));
      if (event.error) throw new Refusal(500, event.error);
      yield event;
    }
  }
}
