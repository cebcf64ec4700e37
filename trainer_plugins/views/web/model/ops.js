// The ops of a capture, found by layer or by name.
import { failures } from "./capture.js";

/** @import { OpsPart } from "../types.js" */
/** @import { Sum } from "./capture.js" */

/**
 * @typedef {object} OpLine
 * @property {number} layer
 * @property {string} phase
 * @property {string} op
 * @property {string[]} calls Each distinct call, with its shapes, dtypes and other arguments.
 * @property {string[]} sources
 * @property {Record<string, number | null>} values
 * @property {Record<string, number>} kernels
 * @property {string[]} fused
 * @property {number} rank
 */

export class OpIndex {
  #kernelNames;
  #metrics;

  /** @param {OpsPart} payload */
  constructor({ metrics, calls: texts, sources: places, kernel_names, lines }) {
    this.#kernelNames = kernel_names;
    this.#metrics = new Set(metrics);
    /** @type {OpLine[]} */
    this.lines = lines.map(([layer, phase, op, rank, signatures, origins, values, kernels, fused]) => {
      const [calls, sources] = [signatures.map((at) => texts[at]), origins.map((at) => places[at])];
      return { layer, phase, op, rank, calls, sources, values, kernels, fused };
    });
    this.byLayer = groupBy(this.lines, (line) => line.layer);
    this.byOp = groupBy(this.lines, (line) => line.op);
  }

  /**
   * @param {OpLine[]} lines
   * @returns {Sum}
   */
  sum(lines) {
    return (metric, part) => {
      const countFailures = metric.startsWith(failures(""));
      const name = countFailures ? metric.slice(1) : metric;
      if (!this.#metrics.has(name)) return null;
      let sum = 0;
      for (const { phase, values } of lines) {
        if (part !== null && phase !== part) continue;
        const value = Object.hasOwn(values, name) ? values[name] : 0;
        sum += countFailures ? Number(value === null) : (value ?? 0);
      }
      return sum;
    };
  }

  /**
   * The layers' ops, with like calls of different layers together.
   * @param {number[]} layers
   */
  calls(layers) {
    const lines = layers.flatMap((layer) => this.byLayer.get(layer) ?? []);
    return [...groupBy(lines, (line) => [line.phase, line.op, line.calls[0]].join("\n")).values()];
  }

  /**
   * Device time by kernel name, largest first.
   * @param {OpLine[]} lines
   */
  kernels(lines) {
    /** @type {Map<string, number>} */
    const times = new Map();
    for (const [index, us] of lines.flatMap((line) => Object.entries(line.kernels))) {
      const name = this.#kernelNames[Number(index)];
      times.set(name, (times.get(name) ?? 0) + us);
    }
    return [...times].sort((a, b) => b[1] - a[1]);
  }

  /**
   * For each layer that runs an op whose name holds the text, those names.
   * @param {string} text In lower case.
   */
  search(text) {
    /** @type {Map<number, Set<string>>} */
    const found = new Map();
    for (const [op, lines] of this.byOp) {
      if (!op.toLowerCase().includes(text)) continue;
      for (const { layer } of lines) found.set(layer, (found.get(layer) ?? new Set()).add(op));
    }
    return found;
  }
}

/**
 * @template Item, Key
 * @param {Iterable<Item>} items
 * @param {(item: Item) => Key} keyOf
 */
export function groupBy(items, keyOf) {
  /** @type {Map<Key, Item[]>} */
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    const group = groups.get(key);
    if (group) group.push(item);
    else groups.set(key, [item]);
  }
  return groups;
}
