// Which layers the icicle chart draws, in the few levels that it has room for.

/** @import { Capture, LayerNode } from "./capture.js" */

/**
 * @typedef {object} Cell
 * @property {LayerNode | null} node Null is the whole step.
 * @property {Cell | null} parent
 * @property {number} value
 * @property {number} rest The part of the value that no cell below has.
 * @property {number} level
 */

export const LEVELS = 6;
const NARROWEST_DRAWN = 0.002;
const NARROWEST_SELECTED = 0.03;
// A layer with this much of its cost in one child would only repeat that child's bar.
const PASSED_THROUGH = 0.95;

/**
 * The top cell is the whole step, or else the highest layer under which the selected one and its children show.
 * @param {Capture} capture
 * @param {LayerNode[]} roots
 * @param {string} metric
 * @param {LayerNode | null} selected
 */
export function icicleCells(capture, roots, metric, selected) {
  /** @param {LayerNode | null} node */
  const cost = (node) => Math.max(0, capture.sum(node?.members ?? capture.roots)(metric, null) ?? 0);

  /** @param {LayerNode | null} top */
  function below(top) {
    /** @type {Cell[]} */
    const cells = [];
    const narrowest = NARROWEST_DRAWN * cost(top);
    /** @type {(node: LayerNode | null, parent: Cell | null) => void} */
    const add = (node, parent) => {
      const [value, children] = [cost(node), node?.children ?? roots];
      if (value <= narrowest || parent?.level === LEVELS) return;
      const skipped =
        parent && node?.parent && node !== selected && children.some((child) => cost(child) >= PASSED_THROUGH * value);
      const cell = skipped ? parent : { node, parent, value, rest: value, level: (parent?.level ?? 0) + 1 };
      if (!skipped) cells.push(cell);
      if (!skipped && parent) parent.rest = Math.max(0, parent.rest - value);
      for (const child of children) add(child, cell);
    };
    add(top, null);
    return cells;
  }

  if (!selected || !cost(selected)) return below(null);
  const ancestors = [];
  for (let node = selected.parent; node; node = node.parent) ancestors.unshift(node);
  for (const top of [null, ...ancestors]) {
    const cells = below(top);
    const cell = cells.find(({ node }) => node === selected);
    const room = cell && (cell.level < LEVELS || selected.children.length === 0);
    if (room && cell.value >= NARROWEST_SELECTED * cells[0].value) return cells;
  }
  return below(selected.parent && !selected.children.length ? selected.parent : selected);
}
