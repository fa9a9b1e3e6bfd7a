// Tokens shaded by their probability, and the table of what else the model might have written.

import { byId, element, percent } from "./dom.js";

const table = byId("odds");
const scores = new WeakMap();
let chosen = null;
let isPointedAt = false; // and not chosen by a key

/** A token that has no score is plain text. */
export function shaded(token) {
  if (!token.others) return token.text;
  const span = element("span", { className: "token" }, token.text);
  span.style.setProperty("--doubted", (1 - Math.exp(token.logprob)) ** 2); // squared, or prose is all one colour
  scores.set(span, token);
  return span;
}

/** Lets a pointer, a finger or the arrow keys choose among the tokens in `words`. */
export function makeInspectable(words) {
  Object.assign(words, { tabIndex: 0, role: "group", ariaLabel: "Reply; the left and right arrows go through its tokens" });
  // Not `pointerover`, which also comes when a key scrolls other text under a resting pointer.
  words.addEventListener("pointermove", (event) => event.target !== chosen && choose(event.target, true));
  words.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && isPointedAt && choose(null));
  words.addEventListener("blur", () => choose(null));
  words.addEventListener("keydown", (event) => {
    const all = [...words.querySelectorAll(".token")];
    const at = all.indexOf(chosen);
    const to = { ArrowRight: at + 1, ArrowLeft: Math.max(at - 1, 0), Home: 0, End: all.length - 1 }[event.key];
    if (!all[to] || event.altKey || event.metaKey) return;
    event.preventDefault();
    all[to].scrollIntoView({ block: "nearest" });
    choose(all[to]);
  });
}

function choose(span, byPointer = false) {
  isPointedAt = byPointer;
  chosen?.classList.remove("chosen");
  chosen = scores.has(span) ? span : null;
  table.hidden = !chosen;
  if (!chosen) return;
  chosen.classList.add("chosen");
  const { whole, logprob, others } = scores.get(chosen);
  const rows = [[whole, logprob, "chosen"], ...others].sort((a, b) => b[1] - a[1]);
  table.replaceChildren(...rows.map(row));
  place();
}

function row([text, logprob, className = ""]) {
  const cells = [JSON.stringify(text), percent(Math.exp(logprob))];
  return element("tr", { className }, ...cells.map((cell) => element("td", {}, cell)));
}

function place() {
  if (!chosen) return;
  const { left, top, bottom } = [...chosen.getClientRects()].at(-1) ?? {};
  if (left === undefined) return choose(null); // its reply has gone
  const below = bottom + 6 + table.offsetHeight < innerHeight;
  table.style.top = `${below ? bottom + 6 : top - 6 - table.offsetHeight}px`;
  table.style.left = `${Math.max(4, Math.min(left, document.body.clientWidth - table.offsetWidth - 4))}px`;
}

/** That key then does not also stop the reply. */
function closeOnEscape(event) {
  if (event.key !== "Escape" || !chosen) return;
  choose(null);
  event.stopPropagation();
}

addEventListener("keydown", closeOnEscape, { capture: true });
addEventListener("scroll", place, { capture: true });
addEventListener("click", (event) => choose(event.target, true));
