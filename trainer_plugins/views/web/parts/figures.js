// The small pieces that show a number: its text, its bar and its colour.
import { h } from "../dom.js";
import { describe, sentenceCase } from "../model/metrics.js";
import { duration, percent } from "../model/units.js";

/** @import { Capture, Reading, Sum } from "../model/capture.js" */

/**
 * @param {Reading} reading
 * @param {Pick<ReturnType<typeof describe>, "format">} unit
 */
export function figure({ value, atLeast, reason }, { format }) {
  if (value === 0 && !atLeast) return h("span", { class: "figure zero" }, "0");
  const kind = value === null ? "figure missing" : "figure";
  return h("span", { class: kind, title: reason || null }, `${atLeast ? "≥ " : ""}${format(value)}`);
}

/**
 * The custom property that holds the colour of a phase or of a kind of memory.
 * @param {string | null} part
 */
export const colourOf = (part) => (part && /^\w+$/.test(part) ? `--${part}` : "--bar");

/** @param {string} part */
export function swatch(part) {
  return h("span", { class: "swatch", style: `background: var(${colourOf(part)})` });
}

/**
 * @param {number} fraction
 * @param {string | null} part
 * @param {string | null} title
 */
export function segment(fraction, part, title = null) {
  const width = 100 * Math.min(1, Math.max(0, fraction || 0));
  return h("span", { style: `width: ${width}%; background: var(${colourOf(part)})`, title });
}

/**
 * A bar with a segment for each phase, or each kind of memory.
 * @param {Capture} capture
 * @param {Sum} sum
 * @param {string} metric
 * @param {number} scale The value that fills the bar.
 */
export function stackedBar(capture, sum, metric, scale) {
  const parts = capture.partsOf(metric).filter((part) => part !== sum.apart?.(metric));
  const segments = (parts.length ? parts : [null]).map((part) => {
    const { value } = capture.read(sum, metric, part);
    if (!value) return null;
    return segment(value / scale, part, part && `${sentenceCase(part)}: ${describe(metric).format(value)}`);
  });
  return h("span", { class: "stack" }, segments);
}

/**
 * The whole step's metric as a bar, with the value and share of each part below it.
 * @param {Capture} capture
 * @param {string} metric
 * @param {number} idleUs Time in which the device did nothing, which ends the bar.
 */
export function breakdown(capture, metric, idleUs = 0) {
  const whole = capture.whole(metric, null) ?? 0;
  const entries = capture.partsOf(metric).map((part) => {
    const reading = capture.read(capture.whole, metric, part);
    return h(
      "li",
      { "data-part": part },
      swatch(part),
      sentenceCase(part),
      figure(reading, describe(metric)),
      h("span", { class: "muted" }, percent((reading.value ?? 0) / whole)),
    );
  });
  const bar = stackedBar(capture, capture.whole, metric, whole + idleUs);
  if (idleUs) {
    bar.append(segment(idleUs / (whole + idleUs), "idle"));
    entries.push(h("li", {}, swatch("idle"), "Idle", h("span", { class: "figure" }, duration(idleUs))));
  }
  return h("div", { class: "breakdown" }, bar, h("ul", { class: "legend" }, entries));
}

/**
 * A plain table whose first column is text and whose others are numbers.
 * @param {string} name
 * @param {string[]} titles
 * @param {import("../dom.js").Child[][]} rows
 * @param {number} textColumns
 */
export function grid(name, titles, rows, textColumns = 1) {
  /** @type {(tag: "th" | "td", cells: import("../dom.js").Child[]) => HTMLElement} */
  const line = (tag, cells) =>
    h("tr", {}, ...cells.map((cell, at) => h(tag, { class: at < textColumns ? "text" : null }, cell)));
  const body = rows.map((cells) => line("td", cells));
  return h("table", { class: "grid", "aria-label": name }, h("thead", {}, line("th", titles)), h("tbody", {}, body));
}
