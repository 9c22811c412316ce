// Throughput and latency, from `/metrics`.

import { send } from "../lib/api.js";
import { Counters } from "../lib/counters.js";

export const SLOTS = 56; // about as many samples as a minute brings
const SPAN_SECONDS = 10; // tokens are counted when their request ends, so a shorter span would only flicker
const SERIES = "requests_total|completion_tokens_total|(?:request|first_token)_seconds_(?:sum|count)";
const SAMPLE = new RegExp(`^roundhouse_(${SERIES})\\{.*?model="([^"]*)".*\\} (\\S+)$`, "gm");
const counters = new Counters();

export async function sample() {
  const values = new Map();
  for (const [, series, model, value] of (await (await send("GET", "/metrics")).text()).matchAll(SAMPLE)) {
    for (const name of [`${series} ${model}`, `${series} *`]) values.set(name, (values.get(name) ?? 0) + Number(value));
  }
  counters.add(values);
}

/** Of one model, or of all. */
export function traffic(model = "*") {
  const mean = (series) => counters.mean(`${series}_seconds_sum ${model}`, `${series}_seconds_count ${model}`);
  return {
    tokens: counters.rates(`completion_tokens_total ${model}`, SPAN_SECONDS),
    requests: counters.rates(`requests_total ${model}`, SPAN_SECONDS),
    latency: mean("request"),
    firstToken: mean("first_token"),
  };
}
