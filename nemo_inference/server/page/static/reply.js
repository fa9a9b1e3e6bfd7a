// One reply: its thought and its text as they arrive, then its figures and its buttons.

import { stream } from "./api.js";
import { showCurl } from "./curl.js";
import { copy, element } from "./dom.js";
import { Scores } from "./scores.js";
import { makeInspectable, shaded } from "./tokens.js";

export class Reply {
  text = "";
  thought = "";
  #request;
  #scores = new Scores();
  #thoughtWords = element("div", { className: "words" });
  #words = element("div", { className: "words" });
  #figures = element("span", { className: "note" });

  /** A chat's reply has a `speaker`, and a completion has its `prompt` before it. `note` shows until its first token. */
  constructor(request, { speaker, prompt = "", again, note = "" }) {
    this.#request = request;
    this.#figures.textContent = note;
    const button = (name, onclick) => element("button", { className: `quiet ${name.toLowerCase()}`, onclick }, name);
    const footer = element(
      "footer",
      {},
      this.#figures,
      button("Copy", (event) => copy(prompt + this.text, event.target)),
      button("Again", again),
      button("curl", () => showCurl(request)),
    );
    const heading = speaker ? [element("h2", {}, speaker)] : [];
    if (prompt) this.#words.append(element("span", { className: "prompt" }, prompt));
    if (request.body.logprobs) [this.#thoughtWords, this.#words].forEach(makeInspectable);
    this.element = element("article", { className: "reply", ariaBusy: "true" }, ...heading, this.#words, footer);
  }

  /** Stopping by `signal` is no error. */
  async receive(signal) {
    const times = { sent: performance.now() };
    let reason;
    try {
      for await (const { choices, usage } of stream(this.#request, signal)) {
        if (usage) this.#report(...speed(usage.completion_tokens, times), reason === "length" && "hit the limit");
        for (const choice of choices) {
          times.last = performance.now();
          if (!times.first) this.#figures.textContent = "";
          times.first ??= times.last;
          reason = choice.finish_reason;
          if (choice.logprobs) this.#scores.add(choice.logprobs);
          this.#think(choice.delta?.reasoning_content);
          this.#say(choice.delta?.content ?? choice.text);
        }
      }
    } catch (error) {
      this.#report(signal.aborted ? "stopped" : "broken off");
      if (!signal.aborted) throw error;
    } finally {
      this.element.ariaBusy = "false";
    }
  }

  #think(text) {
    if (!text) return;
    if (!this.thought) this.#words.before(element("details", {}, element("summary", {}, "Reasoning"), this.#thoughtWords));
    this.#thoughtWords.append(...this.#scores.take(text, this.thought !== "").map(shaded));
    this.thought += text;
  }

  #say(text) {
    if (!text) return;
    this.#words.append(...this.#scores.take(text, this.text !== "" || !this.thought).map(shaded));
    this.text += text;
  }

  #report(...facts) {
    const { model, seed } = this.#request.body;
    this.#figures.textContent = [...facts, model, `seed ${seed}`].filter(Boolean).join(" · ");
  }
}

/** The rate counts from the sending: from the first token, a reply that was read late would seem fast. */
function speed(tokens, { sent, first, last }) {
  return [
    tokens === 1 ? "1 token" : `${tokens} tokens`,
    `${Number(((1000 * tokens) / (last - sent)).toPrecision(3))} a second`,
    `first in ${((first - sent) / 1000).toFixed(2)} s`,
  ];
}
