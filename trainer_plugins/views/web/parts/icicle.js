// The model as an icicle chart, linked to the table through the selection.
import { changeDetector } from "../dom.js";
import { selecting, shortName } from "../model/capture.js";
import { describe, layerTitle } from "../model/metrics.js";
import { percent } from "../model/units.js";
import { Chart, plain, themed } from "./chart.js";

/** @import { LayerNode } from "../model/capture.js" */
/** @import { Part, Scene } from "../types.js" */
/** @typedef {{id: string, parent: string, node: LayerNode | null, value: number, rest: number, level: number}} Cell */

const LEVELS = 6;
const LEVEL_HEIGHT = 22;
const NARROWEST_DRAWN = 0.002;
const NARROWEST_SELECTED = 0.03;

/**
 * The cells in sight. The top one is the whole step, or the highest layer under which the selection can be seen.
 * @param {Scene} scene
 */
function layOut({ capture, metric, state }) {
  const tree = capture.tree(state.fold === "on");
  const selection = capture.selection(state);
  const selected = selection && tree.nodeOf[selection.index];
  /** @param {LayerNode | null} node */
  const cost = (node) => Math.max(0, (node ? capture.sum(node.members) : capture.whole)(metric, null) ?? 0);

  let top = selected && cost(selected) ? selected : null;
  for (let levels = top?.children.length ? 2 : 1; selected && top && levels < LEVELS; levels++) {
    if (cost(selected) < NARROWEST_SELECTED * cost(top.parent) && top !== selected) break;
    top = top.parent;
  }

  /** @type {Cell[]} */
  const cells = [];
  /** @type {(node: LayerNode | null, parent: string, level: number) => number} */
  const add = (node, parent, level) => {
    const value = cost(node);
    if (!value || level > LEVELS || (value < NARROWEST_DRAWN * cells[0]?.value && node !== selected)) return 0;
    const cell = { id: `cell-${cells.length}`, parent, node, value, rest: 0, level };
    cells.push(cell);
    const below = (node?.children ?? tree.roots).reduce((sum, child) => sum + add(child, cell.id, level + 1), 0);
    cell.rest = Math.max(0, value - below);
    return value;
  };
  add(top, "", 1);
  return { cells, selected };
}

/** @returns {Part} */
export function icicle() {
  const chart = new Chart("Icicle chart of the model", "plotly_icicleclick");
  const changed = changeDetector();
  const reshaped = changeDetector();
  return {
    element: chart.element,
    async update(scene) {
      const { capture, metric, state, dark, set } = scene;
      if (!changed(capture, metric, state.layer, state.fold, state.icicle, dark)) return;
      const { cells, selected } = layOut(scene);
      chart.element.hidden = state.icicle !== "on" || cells.length === 0;
      if (chart.element.hidden) return;
      const levels = Math.max(...cells.map((cell) => cell.level));
      // A height that followed the selection would move the table's rows from under the pointer.
      if (reshaped(capture, metric, state.fold)) {
        chart.element.style.height = `${(cells[0].node ? LEVELS : levels) * LEVEL_HEIGHT}px`;
      }
      const { title, format } = describe(metric);
      const whole = capture.whole(metric, null) || 1;
      const labels = cells.map(({ node, level, value }) => {
        const name = node
          ? layerTitle(level === 1 ? node.name : shortName(node))
          : `Whole step, by ${title.toLowerCase()}`;
        const type = node && /^[\d,-]+$/.test(name) ? ` ${capture.types[node.members[0]]}` : "";
        return plain(`${name}${type}  ${percent(value / whole)}`);
      });
      const hovers = cells.map(({ node, value }) => {
        const lines = node ? [layerTitle(node.name), capture.types[node.members[0]]] : ["Whole step"];
        return [...lines.filter(Boolean), `${title}: ${format(value)}`].map(plain).join("<br>");
      });
      /** @param {Cell} cell */
      const kind = ({ node, rest, value }) =>
        node && node === selected ? "chosen" : rest > value / 2 ? "leaf" : "box";
      const colours = Object.fromEntries(["chosen", "leaf", "box"].map((name) => [name, themed(`--icicle-${name}`)]));
      const [text, page] = [themed("--text"), themed("--page")];
      const trace = {
        type: "icicle",
        ids: cells.map((cell) => cell.id),
        parents: cells.map((cell) => cell.parent),
        // With totals, plotly draws nothing if rounding makes children exceed their parent.
        values: cells.map((cell) => cell.rest),
        branchvalues: "remainder",
        labels,
        hovertext: hovers,
        hoverinfo: "text",
        textposition: "middle left",
        textfont: { color: cells.map((cell) => (kind(cell) === "chosen" ? page : text)) },
        marker: { colors: cells.map((cell) => colours[kind(cell)]), line: { color: page, width: 1 } },
        leaf: { opacity: 1 },
        tiling: { orientation: "v" },
        pathbar: { visible: false },
      };
      const layout = { margin: { l: 0, r: 0, t: 0, b: 0 }, uniformtext: { minsize: 11, mode: "hide" } };
      await chart.draw(scene, [trace], layout, (point) => {
        const cell = cells.find(({ id }) => id === point.id);
        // A second click on the top cell goes up a level, which is the way out of a zoom.
        const node = cell === cells[0] && cell.node === selected ? cell.node?.parent : cell?.node;
        set(node ? selecting(capture, node) : { layer: null });
      });
    },
  };
}
