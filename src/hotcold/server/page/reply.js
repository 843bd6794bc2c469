// Asks the model for the answer to a question.
import { countPiece, showUsage } from "./activity.js";
import * as context from "./context.js";
import { events } from "./server.js";

const BASE_MODEL_TOKENS = 256;

// Fills in the last of `exchanges`, and calls `changed` as it grows. `asking` is as in context.js,
// with the chat's `temperature`. `switched` says that another model chose the exchange's `first`.
export async function streamReply(asking, exchanges, { changed, needsRoom, switched }) {
  const exchange = exchanges.at(-1);
  let { first } = exchange;
  if (switched && asking.model.chat) {
    first = await context.earliestStart(asking, exchanges);
  } else if (needsRoom || (await context.isNearlyFull(asking, exchanges))) {
    first = context.laterStart(exchanges, first);
  }
  for (;;) {
    try {
      for await (const event of request(asking, exchanges, first)) {
        asking.signal.throwIfAborted(); // events that had already arrived
        exchange.first = first; // only now, so that a message that can never fit costs no others
        record(event, exchange);
        changed();
      }
      return;
    } catch (error) {
      if (!context.isTooLong(error)) throw error;
      const later = context.laterStart(exchanges, first);
      if (later === first) {
        error.message = await context.explainTooLong(asking, error);
        throw error;
      }
      first = later;
    }
  }
}

function request({ model, system, temperature, signal }, exchanges, first) {
  const fields = {
    model: model.name,
    ...model.sampling,
    temperature: temperature ?? model.sampling.temperature,
    stream: true,
    stream_options: { include_usage: true },
  };
  if (model.chat) {
    const messages = context.messages(system, exchanges, first);
    return events("v1/chat/completions", { ...fields, messages }, signal);
  }
  const prompt = exchanges.at(-1).question;
  return events("v1/completions", { ...fields, prompt, max_tokens: BASE_MODEL_TOKENS }, signal);
}

function record({ model, choices: [choice], usage, timings }, exchange) {
  exchange.model = model;
  if (choice) {
    const text = choice.delta?.content ?? choice.text ?? "";
    const thought = choice.delta?.reasoning_content ?? "";
    exchange.answer += text;
    exchange.reasoning += thought;
    exchange.end = choice.finish_reason ?? null;
    if (text || thought) countPiece();
    return;
  }
  showUsage(usage, timings);
  exchange.tokens = context.tokensKept(exchange, usage);
}
