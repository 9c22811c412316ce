// One streamed answer: getting it, and showing it.

import { send, values, wasStopped } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, duration, number } from "../lib/format.js";
import { markdown } from "../lib/markdown.js";
import { find } from "../lib/server.js";
import { chip, copyButton, failure, progress } from "../lib/widgets.js";
import { isEmpty } from "./conversation.js";
import { feedbackButtons } from "./feedback.js";

export const newAnswer = (model) => ({ model, text: "", reasoning: "", calls: [], open: true });

/** Fills in `answer`, failures too, and calls `onChange` as it grows. */
export async function stream(answer, { path, body }, signal, onChange) {
  const began = performance.now();
  try {
    const response = await send("POST", path, { ...body, stream_options: { include_usage: true } }, { signal });
    answer.version = response.headers.get("X-Roundhouse-Version");
    for await (const { id, choices: [choice], usage } of values(response)) {
      const seconds = (performance.now() - began) / 1000;
      const { content, reasoning_content: reasoning, tool_calls: calls = [], extra } = choice?.delta ?? {};
      answer.text += content ?? "";
      answer.reasoning += reasoning ?? "";
      answer.extra ??= extra;
      answer.id = id;
      for (const { index, id, function: called } of calls) {
        (answer.calls[index] ??= { id, name: called.name, text: "" }).text += called.arguments ?? "";
      }
      if (content || reasoning) answer.first ??= seconds;
      if (choice?.finish_reason === "length") answer.ending = "cut off at the token limit";
      if (usage) Object.assign(answer, { tokens: usage.completion_tokens, seconds });
      onChange();
    }
  } catch (error) {
    if (wasStopped(error)) answer.ending = "stopped";
    else answer.error = { ...error, message: error.message };
  }
  answer.open = false;
  onChange();
}

function figures({ tokens, seconds, first, ending }) {
  return [
    tokens && count(tokens, "token"),
    tokens > 8 && seconds - first > 0.02 && `${number((tokens - 1) / (seconds - first))} tokens/s`,
    first && `first in ${duration(first)}`,
    ending,
  ].filter(Boolean).join(" · ");
}

/** What a pipeline gave beside its text, such as citations. */
function shown(value) {
  const text = (each) => (typeof each === "string" ? each : JSON.stringify(each));
  const line = (each) => h("p.text.muted", each?.constructor !== Object ? text(each) :
    Object.entries(each).map(([key, part]) => `${key}: ${text(part)}`).join("\n"));
  return Array.isArray(value) ? h("ol", value.slice(0, 100).map((each) => h("li", line(each)))) : line(value);
}

function callView(call, isLast) {
  const oninput = ({ target }) => void (call.result = target.value);
  const about = { "aria-label": `Result of ${call.name}`, placeholder: "What the tool gives back", rows: 1, oninput };
  return h(".call.stack.tight",
    h("code.text", h("b", call.name), `(${call.text})`),
    isLast ? h("textarea.mono", about, call.result) : h("code.text.muted", `→ ${call.result ?? ""}`));
}

/** In the last turn, the results of its tool calls can be typed. */
export function answerView(answer, isLast, onChange) {
  const { model, version, text, correction, reasoning, calls, extra, open, error } = answer;
  const [name] = model.split("@");
  const loading = open && !version && find(name)?.state === "loading";
  const thinks = open && isEmpty(answer);
  return h("article.answer.stack.tight", { "aria-label": `Answer of ${model}`, "aria-busy": open },
    h(".row", h("h3", name), chip(version), correction && h("small", "as you corrected it")),
    loading && progress(find(name).progress ?? { task: "Loading the model" }),
    reasoning && h("details", h("summary", thinks ? "Reasoning…" : "Reasoning"), h("p.text.muted", reasoning)),
    h(".markdown", markdown(correction ?? text)),
    !correction && calls.map((call) => callView(call, isLast && !open)),
    Object.entries(extra ?? {}).map(([key, value]) => h("details", { open: true }, h("summary", key), shown(value))),
    failure(error),
    !open && h(".row.foot", h("small", figures(answer)),
      text && copyButton("quiet", () => correction ?? text),
      !isEmpty(answer) && !error && answer.tokens > 0 && feedbackButtons(answer, onChange)));
}
