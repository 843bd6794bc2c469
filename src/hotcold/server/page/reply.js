// Asks the model for the answer to a chat's last question.
import { countPiece, showUsage } from "./activity.js";
import { model } from "./connection.js";
import { events } from "./server.js";

const FULL = 0.75; // of the context; the rest is for the next question and its answer
const BASE_MODEL_TOKENS = 256;

// Fills in the last exchange, and calls `changed` as it grows.
export async function streamReply(chat, signal, changed, needsRoom) {
  const before = chat.exchanges.slice(chat.first, -1).findLast((exchange) => exchange.tokens);
  const full = needsRoom || before?.tokens > FULL * model.context;
  let first = full ? laterStart(chat, chat.first) : chat.first;
  for (;;) {
    try {
      for await (const event of request(chat, first, signal)) {
        chat.first = first; // only now, so that a message that can never fit costs no others
        record(event, chat.exchanges.at(-1));
        changed();
      }
      return;
    } catch (error) {
      const tooLong = error.code === "context_length_exceeded" || error.status === 413;
      if (!tooLong || laterStart(chat, first) === first) throw error;
      first = laterStart(chat, first);
    }
  }
}

// Drops a third of the text at once, since each drop makes the server read the rest again.
function laterStart(chat, first) {
  const sizeOf = (e) => (e.end === "refused" ? 0 : e.question.length + e.answer.length);
  const sizes = chat.exchanges.slice(first, -1).map(sizeOf);
  let excess = sizes.reduce((sum, size) => sum + size, 0) / 3;
  let count = 0;
  while (excess > 0) excess -= sizes[count++];
  return first + count;
}

function request(chat, first, signal) {
  const fields = {
    ...model.sampling,
    temperature: chat.temperature ?? model.sampling.temperature,
    stream: true,
    stream_options: { include_usage: true },
  };
  if (model.chat) {
    return events("v1/chat/completions", { ...fields, messages: messages(chat, first) }, signal);
  }
  const prompt = chat.exchanges.at(-1).question;
  return events("v1/completions", { ...fields, prompt, max_tokens: BASE_MODEL_TOKENS }, signal);
}

function messages(chat, first) {
  const list = chat.system.trim() ? [{ role: "system", content: chat.system }] : [];
  for (const { question, answer, reasoning, end } of chat.exchanges.slice(first)) {
    if (end === "refused") continue;
    // An unanswered question joins the next, since many templates need the roles to alternate.
    if (list.at(-1)?.role === "user") list.at(-1).content += `\n\n${question}`;
    else list.push({ role: "user", content: question });
    if (answer) {
      list.push({ role: "assistant", content: answer, reasoning_content: reasoning || undefined });
    }
  }
  return list;
}

function record({ choices: [choice], usage, timings }, exchange) {
  if (choice) {
    const text = choice.delta?.content ?? choice.text ?? "";
    const thought = choice.delta?.reasoning_content ?? "";
    exchange.answer += text;
    exchange.reasoning += thought;
    exchange.end = choice.finish_reason;
    if (text || thought) countPiece();
    return;
  }
  showUsage(usage, timings);
  // Templates leave thinking out of later prompts, so it does not count towards a full context.
  const share = exchange.answer.length / (exchange.answer.length + exchange.reasoning.length || 1);
  exchange.tokens = usage.prompt_tokens + share * usage.completion_tokens;
}
