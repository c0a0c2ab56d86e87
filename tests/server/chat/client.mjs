// The AI SDK's own chat class, which is what useChat wraps. Each line of input is JavaScript to evaluate,
// and each line of output is its value.
import { createInterface } from "node:readline";
import * as ai from "ai";

class Chat extends ai.AbstractChat {}

// What a page does when it loads: it fetches the history, and makes a chat that starts from it.
async function open(url, id, user, query, automatic) {
  const headers = { Authorization: `Bearer ${user}` };
  const { messages } = await (await fetch(`${url}chat/${id}`, { headers })).json();
  if (messages.length) await ai.validateUIMessages({ messages });
  const state = {
    status: "ready",
    messages,
    pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
    popMessage: () => (state.messages = state.messages.slice(0, -1)),
    replaceMessage: (at, message) => (state.messages = state.messages.with(at, structuredClone(message))),
    snapshot: structuredClone,
  };
  return new Chat({
    id,
    state,
    transport: new ai.DefaultChatTransport({ api: `${url}chat${query}`, headers }),
    sendAutomaticallyWhen: (chat) =>
      automatic &&
      (ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat) ||
        ai.lastAssistantMessageIsCompleteWithToolCalls(chat)),
  });
}

const chats = {};
for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify((await eval(line)) ?? null));
}
process.exit(0);
