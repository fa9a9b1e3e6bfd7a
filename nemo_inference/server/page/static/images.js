// The images that wait to go with the next message, each a `name` and a data `url`.

import { byId, element } from "./dom.js";

const TYPES = byId("files").accept.split(",");
let waiting = [];

export const attached = () => waiting;

export const thumbnail = ({ name, url }) => element("img", { src: url, alt: name });

export function attach(images) {
  waiting = images;
  byId("images").replaceChildren(...waiting.map(item));
}

/** `mostBytes` is the limit of a request, in which an image takes a third more than in its file. */
export async function addFile(file, mostBytes) {
  const { name } = file;
  const most = (mostBytes * 3) / 4;
  if (!TYPES.includes(file.type)) throw new Error(`${name} is not a PNG, JPEG, WebP or GIF image.`);
  if (file.size > most) throw new Error(`${name} is too large; the limit is ${most / 2 ** 20} MiB.`);
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${name} cannot be read.`));
    reader.readAsDataURL(file);
  });
  attach([...waiting, { name, url }]);
}

function item(image) {
  const onclick = () => {
    attach(waiting.filter((other) => other !== image));
    byId("text").focus();
  };
  const remove = element("button", { type: "button", ariaLabel: `Remove ${image.name}`, onclick }, "×");
  return element("li", {}, thumbnail(image), remove);
}
