// The settings form, and the requests that it makes of a conversation or a prompt.

import { byId, element } from "./dom.js";

const ALTERNATIVES = 5;
const form = byId("settings");
const fields = form.elements;

const numbers = [...form.querySelectorAll("[inputmode]")]; // a field of the type `number` would read 0,5 as 5
const valueOf = (field) => Number(field.value.replace(",", "."));

for (const field of numbers) field.addEventListener("input", () => field.setCustomValidity(problemWith(field)));

export function areValid() {
  for (const field of numbers) field.setCustomValidity(problemWith(field));
  return form.reportValidity();
}

function problemWith(field) {
  const { min = 0, max = Number.MAX_SAFE_INTEGER } = field.dataset;
  const [kind, pattern] = field.inputMode === "decimal" ? ["number", /^\d*[.,]?\d*$/] : ["whole number", /^\d+$/];
  const [text, value] = [field.value.trim(), valueOf(field)];
  if (text ? pattern.test(text) && min <= value && value <= max : !field.required) return "";
  return `Give a ${kind} ${field.dataset.max ? `from ${min} to ${max}` : `of at least ${min}`}.`;
}

/** One that was chosen and has gone stays chosen, so that the next request fails, and does not change its model. */
export function offerAdapters(names) {
  const chosen = fields.adapter.value;
  const all = [...new Set(["", ...names, chosen])];
  if (all.join() === [...fields.adapter.options].map((option) => option.value).join()) return;
  fields.adapter.replaceChildren(...all.map((value) => element("option", { value }, value || "None")));
  fields.adapter.value = chosen;
  fields.adapter.closest("label").hidden = all.length === 1;
}

export function presetSystem(text) {
  fields.system.defaultValue = text;
}

/** Each turn has a `role`, a `text` and perhaps `images` or a `thought`. */
export function chatRequest(turns) {
  const system = fields.system.value.trim() ? [{ role: "system", content: fields.system.value }] : [];
  const messages = [...system, ...turns.map(message)];
  const scoring = fields.shade.checked && { logprobs: true, top_logprobs: ALTERNATIVES };
  return { path: "v1/chat/completions", body: { messages, separate_reasoning: true, ...sampling(), ...scoring } };
}

export function completionRequest(prompt) {
  const scoring = fields.shade.checked && { logprobs: ALTERNATIVES };
  return { path: "v1/completions", body: { prompt, ...sampling(), ...scoring } };
}

function message(turn) {
  return { role: turn.role, content: content(turn), ...(turn.thought && { reasoning_content: turn.thought }) };
}

function content({ text, images = [] }) {
  if (!images.length) return text;
  const detail = fields.low_detail.checked && { detail: "low" };
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url, ...detail } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

function sampling() {
  const given = numbers.filter((field) => field.value.trim());
  const body = Object.fromEntries(given.map((field) => [field.name, valueOf(field)]));
  if (fields.adapter.value) body.model = fields.adapter.value;
  body.seed ??= Math.floor(Math.random() * 1e6); // drawn here, so that the curl line gets the same answer
  const stop = fields.stop.value.split("\n").filter(Boolean);
  if (stop.length) body.stop = stop.map((line) => line.replaceAll("\\n", "\n"));
  return { ...body, stream: true, stream_options: { include_usage: true } };
}
