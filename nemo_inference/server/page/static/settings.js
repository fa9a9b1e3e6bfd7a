// The settings form, and the requests that it makes of a conversation or a prompt.

import { byId } from "./dom.js";

const ALTERNATIVES = 5;
const form = byId("settings");
const fields = form.elements;

export const areValid = () => form.reportValidity();

export function presetSystem(text) {
  fields.system.defaultValue = text;
}

/** Each turn has a `role`, a `text` and perhaps `images`. */
export function chatRequest(turns) {
  const system = fields.system.value.trim() ? [{ role: "system", content: fields.system.value }] : [];
  const messages = [...system, ...turns.map((turn) => ({ role: turn.role, content: content(turn) }))];
  const scoring = fields.shade.checked && { logprobs: true, top_logprobs: ALTERNATIVES };
  return { path: "v1/chat/completions", body: { messages, ...sampling(), ...scoring } };
}

export function completionRequest(prompt) {
  const scoring = fields.shade.checked && { logprobs: ALTERNATIVES };
  return { path: "v1/completions", body: { prompt, ...sampling(), ...scoring } };
}

function content({ text, images = [] }) {
  if (!images.length) return text;
  const detail = fields.low_detail.checked && { detail: "low" };
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url, ...detail } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

function sampling() {
  const given = [...form.querySelectorAll("[type=number]")].filter((field) => field.value !== "");
  const body = Object.fromEntries(given.map((field) => [field.name, field.valueAsNumber]));
  body.seed ??= Math.floor(Math.random() * 1e6); // drawn here, so that the curl line gets the same answer
  const stop = fields.stop.value.split("\n").filter(Boolean);
  if (stop.length) body.stop = stop.map((line) => line.replaceAll("\\n", "\n"));
  return { ...body, stream: true, stream_options: { include_usage: true } };
}
