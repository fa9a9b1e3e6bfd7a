// What each mode keeps and shows. Both have `send`, which returns whether a reply was kept, `again`, and
// `clear`, which returns a function that undoes it.

import { byId, element } from "./dom.js";
import { thumbnail } from "./images.js";
import { Reply } from "./reply.js";
import { chatRequest, completionRequest } from "./settings.js";

export class Chat {
  #log = byId("chat");
  #turns = [];

  /** `receive` streams a reply, and returns whether it is worth keeping. `again` is for a reply's button. */
  constructor({ receive, again }, names) {
    Object.assign(this, { receive, names, onAgain: again });
  }

  async send(text, images) {
    const parts = [...images.map(thumbnail), element("div", { className: "words" }, text)];
    const message = element("article", { className: "message" }, element("h2", {}, this.names.user), ...parts);
    this.#log.append(message);
    const kept = await this.#answer([...this.#turns, { role: "user", text, images }]);
    if (!kept) message.remove();
    return kept;
  }

  async again() {
    const old = this.#log.lastElementChild;
    old.remove();
    if (!(await this.#answer(this.#turns.slice(0, -1)))) this.#log.append(old);
  }

  clear() {
    const [turns, shown] = [this.#turns, [...this.#log.children]];
    this.#turns = [];
    this.#log.replaceChildren();
    return () => {
      this.#turns = turns;
      this.#log.replaceChildren(...shown);
    };
  }

  get images() {
    return this.#turns.flatMap((turn) => turn.images ?? []);
  }

  async #answer(turns) {
    const note = turns.at(-1).images.length ? "Reading the images…" : "";
    const reply = new Reply(chatRequest(turns), { speaker: this.names.assistant, again: this.onAgain, note });
    const kept = await this.receive(reply, this.#log);
    if (kept) this.#turns = [...turns, { role: "assistant", text: reply.text, thought: reply.thought }];
    return kept;
  }
}

export class Completions {
  #log = byId("completion");
  #prompt;

  constructor({ receive, again }) {
    Object.assign(this, { receive, onAgain: again });
  }

  async send(prompt) {
    const kept = await this.receive(new Reply(completionRequest(prompt), { prompt, again: this.onAgain }), this.#log);
    if (kept) this.#prompt = prompt;
    return kept;
  }

  again() {
    return this.send(this.#prompt);
  }

  clear() {
    const shown = [...this.#log.children];
    this.#log.replaceChildren();
    return () => this.#log.replaceChildren(...shown);
  }
}
