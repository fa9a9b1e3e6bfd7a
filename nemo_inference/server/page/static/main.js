// Starts the page, and connects its controls. One reply is written at a time.

import { watchBatch } from "./batch.js";
import { byId } from "./dom.js";
import { addFile, attach, attached } from "./images.js";
import { introduce, served } from "./model.js";
import { areValid } from "./settings.js";
import { Chat, Completions } from "./transcripts.js";

const RETRY_MS = 2000;
const MODES = {
  chat: { field: "Message", hint: "Enter sends; Shift+Enter starts a line" },
  completion: { field: "Prompt", hint: "Ctrl+Enter sends" },
};
const [text, sendButton, clearButton, scroller] = ["text", "send", "clear", "scroller"].map(byId);
const mode = byId("modes").elements.mode;
const undos = {}; // for each mode that has just been cleared
let running = null; // the AbortController of the reply that is being written
let follows = true; // whether the view keeps to the end as a reply grows

const complain = (message) => (byId("problem").textContent = message);

for (const form of document.querySelectorAll("body > :not(dialog) form")) {
  form.addEventListener("submit", (event) => event.preventDefault());
}
await connect();
const actions = { receive, again: () => mayStart() && transcripts[mode.value].again() };
const transcripts = { chat: new Chat(actions, served), completion: new Completions(actions) };
mode.value = served.mode ?? (served.chatProblem ? "completion" : "chat");
showMode();
sendButton.disabled = false;
listen();
listenForImages();
watchBatch(connect);

async function connect() {
  for (;;) {
    try {
      await introduce();
      return complain("");
    } catch (error) {
      complain(error.message);
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}

function showMode() {
  const { field, hint } = MODES[mode.value];
  complain("");
  for (const part of document.querySelectorAll("[data-mode]")) part.hidden = part.dataset.mode !== mode.value;
  text.ariaLabel = text.placeholder = field;
  byId("hint").textContent = hint;
  offerUndo(undos[mode.value]);
  scrollToEnd();
}

function offerUndo(undo) {
  undos[mode.value] = undo;
  clearButton.textContent = undo ? "Undo" : "Clear";
}

function clearOrUndo() {
  const undo = undos[mode.value];
  undo?.();
  offerUndo(!undo && byId(mode.value).children.length ? transcripts[mode.value].clear() : null);
  complain("");
  text.focus();
}

function listen() {
  byId("modes").addEventListener("change", showMode);
  byId("composer").addEventListener("submit", () => (running ? running.abort() : send()));
  // The first click changes what these two do, so a double click would undo itself.
  sendButton.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  clearButton.addEventListener("click", (event) => event.detail > 1 || clearOrUndo());
  addEventListener("focus", () => introduce().catch(() => {})); // the batch's view reports an outage
  for (const example of document.querySelectorAll(".examples button")) {
    example.addEventListener("click", () => {
      const hasDraft = text.value.trim() || (mode.value === "chat" && attached().length);
      if (hasDraft) return mayStart() && transcripts[mode.value].send(example.textContent, []);
      text.value = example.textContent;
      send();
    });
  }
  text.addEventListener("keydown", (event) => {
    const plainSends = mode.value === "chat" && !event.shiftKey && !matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || event.isComposing || !(plainSends || event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    send();
  });
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing && !event.target.closest("dialog")) running?.abort();
  });
  let lastTop = 0;
  scroller.addEventListener("scroll", () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    follows = scrollHeight - scrollTop - clientHeight < 24 || (follows && scrollTop >= lastTop);
    lastTop = scrollTop;
  });
  const growth = new ResizeObserver(() => follows && scrollToEnd());
  for (const part of [scroller, byId("chat"), byId("completion")]) growth.observe(part);
}

function listenForImages() {
  const add = async (files) => {
    if (!served.takesImages) return complain("This model takes no images.");
    if (mode.value !== "chat") return complain("Images go in a chat.");
    complain("");
    const problems = [];
    for (const file of files) {
      await addFile(file, served.mostBytes, transcripts.chat.images).catch((error) => problems.push(error.message));
    }
    if (problems.length) complain(problems.join(" "));
  };
  const take = (event, { files }) => {
    if (!files.length) return;
    event.preventDefault();
    add([...files]);
  };
  byId("add-image").addEventListener("click", () => byId("files").click());
  byId("files").addEventListener("change", ({ target }) => {
    add([...target.files]);
    target.value = "";
  });
  // A spreadsheet's cells come both as text and as an image.
  text.addEventListener("paste", (event) => event.clipboardData.getData("text") || take(event, event.clipboardData));
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => take(event, event.dataTransfer));
}

function mayStart() {
  return !running && areValid();
}

/** A prompt stays in the box, to be changed and tried again. A message comes back to it if it got no reply. */
async function send() {
  const [words, images] = [text.value, attached()];
  if (!mayStart()) return;
  if (mode.value === "completion") return words && transcripts.completion.send(words);
  if (!words.trim() && !images.length) return;
  text.value = "";
  attach([]);
  if (await transcripts.chat.send(words, images)) return;
  text.value = [words, text.value].filter(Boolean).join("\n");
  attach([...images, ...attached()]);
}

/** Returns whether the reply stays, which it does unless it was stopped or failed before it had any text. */
async function receive(reply, log) {
  const controller = new AbortController();
  let failed = false;
  setRunning(controller);
  offerUndo(null);
  complain("");
  log.append(reply.element);
  scrollTo(0, 0); // on a phone, back from the settings
  scrollToEnd();
  if (!document.activeElement.closest("#composer") && !matchMedia("(pointer: coarse)").matches) text.focus();
  await reply.receive(controller.signal).catch((error) => {
    failed = true;
    complain(error.message);
  });
  setRunning(null);
  const stays = reply.text + reply.thought !== "" || !(failed || controller.signal.aborted);
  if (!stays) reply.element.remove();
  return stays;
}

function setRunning(controller) {
  running = controller;
  sendButton.textContent = running ? "Stop" : "Send";
  sendButton.classList.toggle("stops", running !== null);
  clearButton.disabled = running !== null;
}

function scrollToEnd() {
  follows = true;
  scroller.scrollTop = scroller.scrollHeight;
}
