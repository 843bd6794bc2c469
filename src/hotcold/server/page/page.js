// The chat page. Text from the model or the server only ever becomes text nodes.
const UNITS = ["gpu", "cpu", "skipped"];
const POLL_MS = 300;
const $ = (id) => document.getElementById(id);

let turns = []; // { role, content }
let isChat = true; // a base model continues each message instead
let running = null; // the AbortController of the reply in progress
let totals = null; // of each layer, when last read

async function call(path, options = {}) {
  const key = $("key").value.trim();
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  $("unlock").hidden = response.status !== 401;
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `the server answered ${response.status}`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection closed before the reply ended");
    const lines = (rest + value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

function element(tag, className, parent) {
  return parent.appendChild(Object.assign(document.createElement(tag), { className }));
}

function percent(work, unit) {
  return `${Math.round((100 * work[unit]) / (work.gpu + work.cpu + work.skipped))}%`;
}

// Shows what the server has decoded since the last call, for all of its clients.
async function showActivity(draw = true) {
  const { model, chat, layers } = await (await call("activity")).json();
  const strips = $("layers"), before = totals;
  [$("model").textContent, isChat, totals] = [model, chat, layers];
  if (strips.children.length !== layers.length) {
    strips.replaceChildren();
    for (const _ of layers) {
      const strip = element("li", "", strips);
      for (const unit of UNITS) element("i", unit, strip);
    }
    return;
  }
  const gained = layers.map((layer, i) =>
    Object.fromEntries(UNITS.map((unit) => [unit, layer[unit] - before[i][unit]])),
  );
  const sum = Object.fromEntries(UNITS.map((u) => [u, gained.reduce((n, g) => n + g[u], 0)]));
  // Totals can fall, after a restart or from another replica.
  if (!draw || sum.gpu + sum.cpu <= 0 || UNITS.some((unit) => sum[unit] < 0)) return;
  for (const unit of UNITS) $(unit).value = percent(sum, unit);
  gained.forEach((work, i) => {
    const strip = strips.children[i];
    strip.title = `Layer ${i}: ${UNITS.map((u) => `${u} ${percent(work, u)}`).join(", ")}`;
    UNITS.forEach((u, j) => (strip.children[j].style.flexGrow = parseInt(percent(work, u))));
  });
}

async function watchActivity(signal) {
  while (!signal.aborted) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    await showActivity().catch(() => {}); // the reply reports its own errors
  }
}

function append(bubble, text) {
  const log = $("log"), following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  bubble.append(text);
  if (following) log.scrollTop = log.scrollHeight;
}

async function streamReply(messages, bubble, signal) {
  const input = isChat ? { messages } : { prompt: messages.at(-1).content, max_tokens: 256 };
  const sampling = { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05 };
  const stream = { stream: true, stream_options: { include_usage: true } };
  const body = JSON.stringify({ ...input, ...sampling, ...stream });
  const path = isChat ? "v1/chat/completions" : "v1/completions";
  let start = 0, pieces = 0;
  for await (const event of events(await call(path, { method: "POST", body, signal }))) {
    const [choice] = event.choices;
    if (choice) {
      const text = choice.delta?.content ?? choice.text;
      if (text) append(bubble, text);
      if (pieces++) $("rate").value = ((1000 * (pieces - 1)) / (performance.now() - start + 1)).toFixed(1);
      else start = performance.now();
      if (choice.finish_reason === "length") $("notice").textContent = "The reply reached its limit.";
    } else {
      // The count of pieces was an estimate: one may hold several tokens.
      const { usage, timings } = event;
      $("rate").value = timings.predicted_per_second.toFixed(1);
      $("usage").textContent = `${usage.prompt_tokens} in (${timings.cache_n} cached), ${usage.completion_tokens} out`;
    }
  }
}

async function send(content) {
  const conversation = turns, asked = { role: "user", content };
  const question = element("div", "user", $("log"));
  const bubble = element("div", "assistant", $("log"));
  question.textContent = content;
  $("log").scrollTop = $("log").scrollHeight;
  $("prompt").value = $("notice").textContent = $("usage").textContent = "";
  running = new AbortController();
  [$("send").hidden, $("stop").hidden] = [true, false];
  try {
    await showActivity(false);
    watchActivity(running.signal);
    await streamReply([...conversation, asked], bubble, running.signal);
  } catch (error) {
    if (error.name !== "AbortError") $("notice").textContent = error.message;
  }
  running.abort();
  running = null;
  [$("send").hidden, $("stop").hidden] = [false, true];
  if (bubble.textContent) {
    conversation.push(asked, { role: "assistant", content: bubble.textContent });
  } else {
    // Nothing came of it, so the message goes back to be edited or sent again.
    question.remove();
    bubble.remove();
    if (conversation === turns) $("prompt").value ||= content;
  }
  $("prompt").focus();
}

async function connect() {
  try {
    await showActivity(false);
    $("notice").textContent = isChat ? "" : "This model has no chat template, so it continues your text.";
  } catch (error) {
    $("notice").textContent = error.message;
  }
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running && $("prompt").value.trim()) send($("prompt").value);
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
});
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", () => {
  running?.abort();
  turns = [];
  $("log").replaceChildren();
  $("notice").textContent = $("usage").textContent = "";
  $("prompt").focus();
});
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  connect();
});
connect();
