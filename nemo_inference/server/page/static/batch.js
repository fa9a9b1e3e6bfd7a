// The live view of the batch, from `/stats`.

import { get } from "./api.js";
import { byId, percent } from "./dom.js";

const SECONDS = 60; // the width of a chart's viewBox
const POLL_MS = 1000;
const PATIENCE_MS = 10_000;
const whole = (value) => Math.round(value).toLocaleString("en");
const CHARTS = [
  { id: "queries", lines: ["running", "waiting"], least: 2, format: whole },
  { id: "rate", lines: ["rate"], least: 10, format: whole },
  { id: "cache", lines: ["cache"], least: 0.001, most: 1, format: percent },
];

/** Calls `onReturn` when the server answers after an outage or a restart. A hidden tab asks for nothing. */
export async function watchBatch(onReturn) {
  let samples = [];
  let isGap = false; // since the last sample
  let isDown = false;
  for (;;) {
    const stats = await get("stats", AbortSignal.timeout(PATIENCE_MS)).catch(() => null);
    const [time, last] = [performance.now() / 1000, samples.at(-1)];
    const isBack = stats && (isDown || stats.http_requests_total < last?.requests); // a new server counts from 0
    if (isBack) onReturn();
    if (stats) samples.push(sample(stats, time, isGap || isBack ? undefined : last));
    samples = samples.filter((old) => old.time > time - SECONDS - 2 || old === samples.at(-1));
    isGap = isDown = !stats;
    showLink(!isDown);
    for (const chart of CHARTS) draw(chart, samples, time);
    do await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    while (document.hidden && (isGap = true));
  }
}

/** With no `last` one, it begins a new stretch of the charts. */
function sample(stats, time, last) {
  const tokens = stats.generation_tokens_total;
  return {
    time,
    tokens,
    isFirst: !last,
    requests: stats.http_requests_total,
    running: stats.num_requests_running,
    waiting: stats.num_requests_waiting + stats.num_requests_encoding_images,
    cache: stats.kv_cache_usage_perc,
    rate: last ? Math.max(0, tokens - last.tokens) / (time - last.time) : 0,
  };
}

function showLink(isUp) {
  const [link, text] = [byId("link"), isUp ? "live" : "no answer"];
  if (link.textContent !== text) link.textContent = text; // a screen reader would say it each time
  link.classList.toggle("lost", !isUp);
}

function draw({ id, lines, least, most = Infinity, format }, samples, now) {
  const figure = byId(id);
  const top = Math.min(most, roundUp(Math.max(least, ...samples.flatMap((it) => lines.map((line) => it[line])))));
  const latest = samples.find((it) => it.time === now);
  figure.querySelector("small").textContent = format(top);
  for (const line of lines) {
    figure.querySelector(`[data-now=${line}]`).textContent = latest ? format(latest[line]) : "–";
    const stretches = [];
    for (const it of samples) {
      if (it.isFirst || !stretches.length) stretches.push([]);
      stretches.at(-1).push([SECONDS + it.time - now, 0.97 - (0.9 * it[line]) / top]);
    }
    figure.querySelector(`[data-line=${line}]`).setAttribute("d", stretches.map(area).join(" "));
  }
}

/** It closes below the chart, where its outline does not show. */
function area(points) {
  return `M${points[0][0]},2 L${points.join(" ")} h0.5 V2`;
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 5, 10].find((step) => step * unit >= value);
}
