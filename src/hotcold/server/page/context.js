// What the model sees of a chat. `exchanges` are those up to the one that it answers.
import { model } from "./connection.js";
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

// Whether the answers before the last exchange leave it little room.
export async function isNearlyFull(system, exchanges) {
  const index = exchanges.findLastIndex(({ answer }) => answer);
  const answered = exchanges[index];
  if (!model.chat || answered?.first !== exchanges.at(-1).first) return false; // room has been made
  if (answered.tokens) return answered.tokens > FULL * model.context;
  const usage = await countUsage(system, exchanges.slice(0, index + 1));
  return usage !== null && tokensKept(answered, usage) > FULL * model.context;
}

// Templates leave thinking out of later prompts, so it does not count towards a full context.
export function tokensKept({ answer, reasoning }, usage) {
  const share = answer.length / (answer.length + reasoning.length || 1);
  return usage.prompt_tokens + share * usage.completion_tokens;
}

// For a reply that ended before the server reported its usage. Null if the server cannot say.
export async function countUsage(system, exchanges) {
  const { answer, reasoning, first } = exchanges.at(-1);
  try {
    const [prompt, reply] = await Promise.all([
      countPrompt(system, exchanges, first),
      json("tokenize", { content: reasoning + answer }),
    ]);
    return { prompt_tokens: prompt, completion_tokens: reply.tokens.length };
  } catch {
    return null;
  }
}

async function countPrompt(system, exchanges, first) {
  if (!model.chat) {
    const content = exchanges.at(-1).question;
    return (await json("tokenize", { content, add_special: true })).tokens.length;
  }
  const turns = messages("", exchanges, first).map(({ role, content }) => ({ role, content }));
  const thinking = { type: exchanges.at(-1).reasoning ? "enabled" : "disabled" };
  const body = { system: system.trim() ? system : undefined, messages: turns, thinking };
  return (await json("v1/messages/count_tokens", body)).input_tokens;
}

// For a question that does not fit even without earlier turns. `error` is the server's refusal.
export async function explainTooLong(system, error) {
  if (!model.chat || !system.trim()) return error.message;
  const tokens = await json("tokenize", { content: system }).then(
    (answer) => answer.tokens.length,
    (failure) => (isTooLong(failure) ? Infinity : null),
  );
  if (tokens === null) return error.message;
  if (tokens < model.context) {
    return `${error.message}. The system message, under Settings, takes ${tokens} tokens.`;
  }
  return (
    `the system message is longer than the model's context of ${model.context} tokens. ` +
    "Shorten it under Settings."
  );
}
