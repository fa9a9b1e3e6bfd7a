// Vercel's AI SDK, with the provider and the model that the arguments name. It prints what it got, as JSON.
import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { Output, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, name, prompt, weather] = process.argv.slice(2);
const model = { openai, anthropic }[provider](name);
const cities = [];
const get_weather = tool({
  description: "Get the current weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => (cities.push(city), weather),
});

const plain = await generateText({ model, prompt: "Say hello in one word." });
const loop = streamText({
  model,
  prompt,
  tools: { get_weather },
  stopWhen: stepCountIs(4),
  temperature: 0,
  onError: ({ error }) => { throw error; },
});
const answer = await loop.text;
// The second turn sends the first one's output back, which the OpenAI provider does by reference.
const messages = [{ role: "user", content: "Say hello in one word." }, ...plain.response.messages];
const { output } = await generateText({
  model,
  messages: [...messages, { role: "user", content: "Did you greet me? Answer in JSON." }],
  output: Output.object({ schema: z.object({ greeted: z.boolean() }) }),
});
console.log(JSON.stringify({ plain: plain.text, cities, answer, output }));
