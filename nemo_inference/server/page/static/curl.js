// A request as a line for a POSIX shell.

import { address, hasKey } from "./api.js";
import { byId, copy } from "./dom.js";

const LONGEST_ARGUMENT = 30_000; // characters; Linux takes 128 KiB
let user = null;
let line = "";

export function logInAs(name) {
  user = name;
}

export function showCurl(request) {
  line = curlLine(request);
  const shown = line.replace(/("url":"data:[^,"]*,[^"]{16})[^"]+/g, "$1…");
  byId("curl").textContent = shown;
  byId("curl-note").textContent = [
    "It has the seed, so it gets the same answer.",
    hasKey() ? "Set API_KEY first." : "",
    shown === line ? "" : "Images are cut short here; Copy takes them whole.",
  ].join(" ");
  byId("curl-dialog").showModal();
}

/** It asks for the answer alone, whole. */
function curlLine({ path, body: { stream, stream_options, logprobs, top_logprobs, ...body } }) {
  // JSON leaves these control characters as they are, and a terminal would act on them.
  const json = JSON.stringify(body).replace(/[\x7f-\x9f]/g, (it) => `\\u00${it.charCodeAt(0).toString(16)}`);
  const access = hasKey() ? ['-H "Authorization: Bearer $API_KEY"'] : user ? [`-u ${quoted(user)}`] : [];
  const words = ["curl -sS", quoted(address(path)), ...access, "-H 'Content-Type: application/json'"].join(" ");
  if (json.length <= LONGEST_ARGUMENT) return `${words} -d ${quoted(json)}`;
  return `printf %s ${quoted(json)} | ${words} -d @-`;
}

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

byId("copy-curl").addEventListener("click", (event) => copy(line, event.target));
