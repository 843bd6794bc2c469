// What the model sees of a chat. `exchanges` are those up to the one that it answers.
//
// `asking` is { model, system, signal }: the model as connection.js describes it, the system
// message, and a signal for requests, without which they have a time limit.
import { json } from "./server.js";

const FULL = 0.75; // of the context; the rest is for the next question and its answer

export const isTooLong = (error) => error.code === "context_length_exceeded" || error.status === 413;

export function messages(system, exchanges, first) {
  const list = system.trim() ? [{ role: "system", content: system }] : [];
  const last = exchanges.at(-1);
  for (const exchange of exchanges) {
    const { place, question, answer, reasoning, end } = exchange;
    if (exchange !== last && (place < first || end === "refused")) continue;
    // An unanswered question joins the next, since many templates need the roles to alternate.
    if (list.at(-1)?.role === "user") list.at(-1).content += `\n\n${question}`;
    else list.push({ role: "user", content: question });
    if (answer && exchange !== last) {
      list.push({ role: "assistant", content: answer, reasoning_content: reasoning || undefined });
    }
  }
  return list;
}

// Drops a third of the text at once, since each drop makes the server read the rest again.
export function laterStart(exchanges, first) {
  const sizeOf = (e) => (e.end === "refused" ? 0 : e.question.length + e.answer.length);
  const seen = exchanges.slice(0, -1).filter(({ place }) => place >= first);
  let excess = seen.reduce((sum, exchange) => sum + sizeOf(exchange), 0) / 3;
  for (const exchange of seen) {
    if (excess <= 0) break;
    excess -= sizeOf(exchange);
    first = exchange.place + 1;
  }
  return first;
}

// For a chat that another model has answered so far, whose context may be shorter or longer.
export async function earliestStart(asking, exchanges) {
  let first = 0;
  for (;;) {
    const later = laterStart(exchanges, first);
    if (later === first) return first;
    // If the server cannot count, the request for the reply finds out why.
    const tokens = await countPrompt(asking, exchanges, first).catch(() => 0);
    if (tokens <= FULL * asking.model.context) return first;
    first = later;
  }
}

// Whether the answers before the last exchange leave it little room.
export async function isNearlyFull(asking, exchanges) {
  const { name, chat, context } = asking.model;
  const index = exchanges.findLastIndex(({ answer }) => answer);
  const answered = exchanges[index];
  if (!chat || answered?.first !== exchanges.at(-1).first) return false; // room has been made
  if (answered.tokens && answered.model === name) return answered.tokens > FULL * context;
  const usage = await countUsage(asking, exchanges.slice(0, index + 1));
  return usage !== null && tokensKept(answered, usage) > FULL * context;
}

// Templates leave thinking out of later prompts, so it does not count towards a full context.
export function tokensKept({ answer, reasoning }, usage) {
  const share = answer.length / (answer.length + reasoning.length || 1);
  return usage.prompt_tokens + share * usage.completion_tokens;
}

// For a reply that ended before the server reported its usage. Null if the server cannot say.
export async function countUsage(asking, exchanges) {
  const { answer, reasoning, first } = exchanges.at(-1);
  try {
    const [prompt, reply] = await Promise.all([
      countPrompt(asking, exchanges, first),
      countText(asking, { content: reasoning + answer }),
    ]);
    return { prompt_tokens: prompt, completion_tokens: reply };
  } catch {
    return null;
  }
}

async function countText({ model, signal }, fields) {
  return (await json("tokenize", { model: model.name, ...fields }, signal)).tokens.length;
}

async function countPrompt(asking, exchanges, first) {
  const { model, system, signal } = asking;
  if (!model.chat) return countText(asking, { content: exchanges.at(-1).question, add_special: true });
  const turns = messages("", exchanges, first).map(({ role, content }) => ({ role, content }));
  const thinking = { type: exchanges.at(-1).reasoning ? "enabled" : "disabled" };
  const body = { system: system.trim() ? system : undefined, messages: turns, thinking };
  return (await json("v1/messages/count_tokens", { model: model.name, ...body }, signal)).input_tokens;
}

// For a question that does not fit even without earlier turns. `error` is the server's refusal.
export async function explainTooLong(asking, error) {
  const { model, system } = asking;
  if (!model.chat || !system.trim()) return error.message;
  const uncounted = (failure) => (isTooLong(failure) ? Infinity : null);
  const tokens = await countText(asking, { content: system }).catch(uncounted);
  if (tokens === null) return error.message;
  if (tokens < model.context) {
    return `${error.message}. The system message, under Settings, takes ${tokens} tokens.`;
  }
  return (
    `the system message is longer than the model's context of ${model.context} tokens. ` +
    "Shorten it under Settings."
  );
}
