// A chat's turns: how they become a request's messages, and how they outlast a reload.
//
// A turn is `{text, pictures, tries, shown}`. Each try has an answer for each side, and the one that is `shown` is the
// one that is sent. A turn with no text and no picture only asks for the answer to tools' results.

import { parse, session } from "../lib/api.js";

const KEY = "roundhouse-chat";

export const answersOf = ({ tries, shown }) => tries[shown] ?? [];
export const isEmpty = ({ text, calls }) => !text && !calls.length;

function question({ text, pictures }) {
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  if (!parts.length) return text ? [{ role: "user", content: text }] : [];
  return [{ role: "user", content: [...parts, ...(text ? [{ type: "text", text }] : [])] }];
}

function reply(answer) {
  if (!answer || isEmpty(answer)) return [];
  const { text, correction, reasoning, calls } = answer;
  if (correction) return [{ role: "assistant", content: correction }];
  const made = calls.map(({ id, name, text }) => ({ id, type: "function", function: { name, arguments: text } }));
  return [
    { role: "assistant", content: text, reasoning_content: reasoning || undefined, tool_calls: made[0] && made },
    ...calls.map(({ id, result = "" }) => ({ role: "tool", tool_call_id: id, content: result })),
  ];
}

/** All that is on screen, up to the last turn's question. Each side sees only its own answers. */
export const messagesOf = (turns, side) =>
  turns.flatMap((turn, index) => {
    const answers = index < turns.length - 1 ? answersOf(turn) : [];
    return [...question(turn), ...reply(answers[side < answers.length ? side : 0])];
  });

/** False if the tab's storage cannot hold it. */
export function save(chat) {
  try {
    session.set(KEY, JSON.stringify(chat));
    return true;
  } catch {
    session.remove(KEY);
    return false;
  }
}

export function restore() {
  const chat = parse(session.get(KEY) ?? "{}");
  for (const answer of (chat.turns ?? []).flatMap(({ tries }) => tries.flat())) {
    if (answer?.open) Object.assign(answer, { open: false, ending: "stopped" });
  }
  return chat;
}
