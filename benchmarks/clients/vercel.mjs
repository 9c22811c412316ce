// A tool call and the turn after it, with Vercel's AI SDK: node vercel.mjs PROVIDER URL TASK
import { readFileSync } from "node:fs";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, url, file] = process.argv.slice(2);
const task = JSON.parse(readFileSync(file));
const create = provider === "openai" ? createOpenAI : createAnthropic;
const stock = tool({
  description: task.tool,
  inputSchema: z.object({ plant: z.string() }),
  execute: async ({ plant }) => {
    console.log("TOOL RAN", plant);
    return task.result;
  },
});
const model = create({ baseURL: `${url}/v1`, apiKey: "none" })("m");
const options = { model, system: task.instructions, prompt: task.question, tools: { stock } };
console.log(await streamText({ ...options, stopWhen: stepCountIs(3) }).text);
