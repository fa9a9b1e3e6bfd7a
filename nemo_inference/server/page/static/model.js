// What the server serves. It is read again after an outage, and when the user comes back to the window.

import { get } from "./api.js";
import { logInAs } from "./curl.js";
import { byId } from "./dom.js";
import { offerAdapters, presetSystem } from "./settings.js";

/** The page's preset, and `takesImages`. */
export const served = {};

export async function introduce() {
  const [preset, { data }] = [await get("page/preset.json"), await get("v1/models")];
  const model = data.find((it) => !it.parent);
  Object.assign(served, preset, { takesImages: model.input_modalities?.includes("image") ?? false });
  document.title = `${model.id} · nemo-inference`;
  byId("model").textContent = `${model.id} · ${model.max_model_len.toLocaleString("en")} tokens of context`;
  byId("chat-problem").textContent = `Chat will not work: ${preset.chatProblem}.`;
  byId("chat-problem").hidden = !preset.chatProblem;
  for (const control of document.querySelectorAll(".for-images")) control.hidden = !served.takesImages;
  presetSystem(preset.system);
  logInAs(preset.login);
  offerAdapters(data.filter((it) => it.parent).map((it) => it.id));
}
