// The server's messages name API fields and flags. On a page they name what is on the screen.

const LABELS = {
  max_tokens: "Most tokens",
  max_length: "Most tokens",
  max_completion_tokens: "Most tokens",
  mix: "General answers mixed in",
  limit: "Most examples",
  encoding: "The file's encoding",
  sheet: "Sheet",
  judge: "Judge",
  pattern: "Pattern",
  prompt_column: "Prompt column",
  answer_column: "Answer column",
  text_column: "Or plain text",
  batch_size: "Batch size",
  train_batch_size: "Batch size",
  guidance_scale: "Guidance",
  lora_strength: "Adapter strength",
};

// Advice for which the page has something other than a field.
const ADVICE = [
  [/Shorten it, or set truncate_prompt_tokens[^.]*\./, "Remove or shorten some turns, or press Clear."],
  [/Name (them|one) with --[^.]*\.$/, "Choose $1 above."],
  [/Name one of its sheets with --sheet/, "Choose one of its sheets above"],
  [/name these with --[^.]*\.$/, "choose these above."],
  [/give --encoding/, "name its encoding under More"],
  [/with skip_invalid \(--skip-invalid\)/, "by ticking “Leave out”"],
  [/(with|give) --ignore-column/, "$1 ignore_columns under “Other options”"],
  [/, --pattern or --score valid_json/, " or --pattern"],
  [/so it needs --from/, "so it belongs under Traffic"],
  [/([Rr])aise --memory/, "$1estart the server with a larger memory budget"],
  [/Give it in --memory/, "Restart the server with a budget for it"],
  [/'roundhouse import ollama'/, "“Import”, on the Models page,"],
  [/type “Import”, on the Models page,/, "press “Import” on the Models page"],
  [/as in 'roundhouse run ([^']*)'/, "as in $1"],
  [/'roundhouse jobs promote [^']*'/, "“Promote”"],
  [/'roundhouse set [^']*'/, "“Record them”, under Review,"],
  [/'roundhouse ps'/, "The Models page"],
  [/Clear it, with '\w+=' or a null/, "Clear it under Behaviour"],
  [/ Send a data URI\./, ""],
  [/\binput\[(\d+)\]/, (_, index) => `Text ${Number(index) + 1}`],
  [/\bdocuments\[(\d+)\]/, (_, index) => `Document ${Number(index) + 1}`],
  [/\bmessages\[\d+\]\.content\[\d+\](\.image_url(\.url)?)?/, "A picture in this chat"],
  [/\btools\[(\d+)\]\.?/, (_, index) => `Tool ${Number(index) + 1}: `],
];

const labelOf = (control) => control?.labels?.[0]?.textContent.trim() || undefined;

/** `error` may be a text. With its `form`, a field has the label that it has there. Users' code is not reworded. */
export function onScreen(error, form) {
  const { message = error, param, op, code } = error;
  if (op || code === "code_failed") return message;
  const label = (name) => labelOf(form?.elements.namedItem(name)) ?? (Object.hasOwn(LABELS, name) && LABELS[name]);
  const word = (whole, flag, name, at) => {
    // A plain word is a field only where the refusal begins with it.
    const isField = name && (flag || name.includes("_") || (at === 0 && name === param?.split(".").at(-1)));
    const found = isField && label(name.replaceAll("-", "_"));
    return found ? `“${found}”` : whole;
  };
  const advised = ADVICE.reduce((text, [pattern, words]) => text.replace(pattern, words), message);
  return advised.replace(/(?<!\w)'[^']*'|“[^”]*”|(?<![\w/.-])(--)?([a-z][a-z_-]*)(?![\w/])/g, word);
}
