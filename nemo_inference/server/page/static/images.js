// The images that wait to go with the next message, each a `name` and a data `url`.

import { byId, element } from "./dom.js";

const STARTS = { png: /^\x89PNG/, jpeg: /^\xff\xd8\xff/, webp: /^RIFF.{4}WEBP/s, gif: /^GIF8/ }; // of their files
const TEXT_BYTES = 1 << 16; // of a request, which images must leave free
let waiting = [];

export const attached = () => waiting;

export const thumbnail = ({ name, url }) => element("img", { src: url, alt: name });

export function attach(images) {
  waiting = images;
  byId("images").replaceChildren(...waiting.map(item));
}

/** `mostBytes` is the limit of a request, in which an image takes a third more than in its file.
 * It also holds the images that were `sent` earlier in the chat. */
export async function addFile(file, mostBytes, sent) {
  const { name } = file;
  const most = (mostBytes * 3) / 4;
  if (file.size > most) throw new Error(`${name} is too large; the limit is ${most / 2 ** 20} MiB.`);
  const bytes = await file.arrayBuffer().catch(() => Promise.reject(new Error(`${name} cannot be read.`)));
  const start = String.fromCharCode(...new Uint8Array(bytes.slice(0, 12)));
  const format = Object.keys(STARTS).find((it) => STARTS[it].test(start));
  if (!format) throw new Error(`${name} is not a PNG, JPEG, WebP or GIF image.`);
  const blob = new Blob([bytes], { type: `image/${format}` });
  (await createImageBitmap(blob).catch(() => Promise.reject(new Error(`${name} is damaged.`)))).close();
  const image = { name, url: await dataUrl(blob) };
  if ([...sent, ...waiting, image].reduce((sum, { url }) => sum + url.length, TEXT_BYTES) > mostBytes) {
    throw new Error(`${name} does not fit; a chat's images may have ${most / 2 ** 20} MiB in all.`);
  }
  attach([...waiting, image]);
}

function dataUrl(blob) {
  const reader = new FileReader();
  reader.readAsDataURL(blob);
  return new Promise((resolve) => (reader.onload = () => resolve(reader.result)));
}

function item(image) {
  const onclick = () => {
    attach(waiting.filter((other) => other !== image));
    byId("text").focus();
  };
  const remove = element("button", { type: "button", ariaLabel: `Remove ${image.name}`, onclick }, "×");
  return element("li", {}, thumbnail(image), remove);
}
