// Which rank is slow, and where. A rank's own work and its waiting for the others are kept apart.
import { changeDetector, fill, h } from "../dom.js";
import { heat, median } from "../model/heat.js";
import { layerTitle } from "../model/metrics.js";
import { duration, signed, size } from "../model/units.js";
import { axis, Chart, plain, themed, ticks } from "../parts/chart.js";
import { collectivesTable } from "../parts/collectives.js";
import { switches } from "../parts/controls.js";
import { grid, segment } from "../parts/figures.js";

/** @import { Matrix } from "../model/heat.js" */
/** @import { Choice } from "../parts/controls.js" */
/** @import { RanksPart, Scene, View } from "../types.js" */

const LISTED_RANKS = 12;
/** @type {Choice[]} */
const SHADINGS = [
  ["excess", "Work above the median rank"],
  ["time", "All work"],
];

/**
 * @param {Scene} scene
 * @param {Chart} chart
 * @param {string[]} blocks
 * @param {{times: Matrix, shades: Matrix, scale: number}} table
 * @param {string} colour
 */
function drawHeatmap(scene, chart, blocks, { times, shades, scale }, colour) {
  const ranks = times[0].length;
  const rowHeight = Math.max(14, Math.min(24, 300 / blocks.length));
  chart.element.style.height = `${blocks.length * rowHeight + 56}px`;
  // With more ranks than pixels, a single slow rank would vanish: a column then shows the worst of several.
  const width = Math.ceil(ranks / 128);
  const worst = shades.map((row) =>
    Array.from({ length: Math.ceil(ranks / width) }, (_, column) => {
      const members = [...row.slice(column * width, (column + 1) * width).keys()].map((at) => column * width + at);
      return members.reduce((best, rank) => ((row[rank] ?? -1) > (row[best] ?? -1) ? rank : best));
    }),
  );
  const trace = {
    type: "heatmap",
    x0: (width - 1) / 2,
    dx: width,
    z: worst.map((row, block) => row.map((rank) => shades[block][rank])),
    hovertext: worst.map((row, block) => {
      const [name, usual] = [plain(layerTitle(blocks[block])), duration(median(times[block]))];
      return row.map((rank) => `${name}<br>rank ${rank}: ${duration(times[block][rank])}<br>median rank: ${usual}`);
    }),
    hoverinfo: "text",
    hoverongaps: false,
    zmin: 0,
    zmax: scale || 1,
    xgap: ranks <= 64 ? 1 : 0,
    ygap: 1,
    colorscale: [
      [0, themed("--raised")],
      [1, themed(colour)],
    ],
    colorbar: {
      ...ticks(scale, duration),
      thickness: 10,
      outlinewidth: 0,
      lenmode: "pixels",
      len: 150,
      y: 1,
      yanchor: "top",
    },
  };
  const shorten = (/** @type {string} */ name) => (name.length > 28 ? `…${name.slice(-27)}` : name);
  const layout = {
    xaxis: axis({
      title: { text: width > 1 ? `Rank (the worst of each ${width})` : "Rank" },
      side: "top",
      showgrid: false,
      dtick: ranks <= 16 ? 1 : undefined,
      fixedrange: true,
    }),
    yaxis: axis({
      tickvals: [...blocks.keys()],
      ticktext: blocks.map((block) => plain(block === "" ? "(rest of the model)" : shorten(block))),
      tickfont: { size: 11 },
      autorange: "reversed",
      showgrid: false,
      fixedrange: true,
    }),
  };
  return chart.draw(scene, [trace], layout, (point) => scene.show([blocks[point.y]]));
}

/** @param {RanksPart} ranks */
function slowestTable({ summaries }) {
  const usual = median(summaries.map((summary) => summary[2])) ?? 0;
  const longest = summaries.reduce((most, [, , work, wait]) => Math.max(most, (work ?? 0) + (wait ?? 0)), 0);
  const rows = summaries
    .toSorted((a, b) => (b[2] ?? 0) - (a[2] ?? 0))
    .slice(0, LISTED_RANKS)
    .map(([rank, step, work, wait, peak]) => [
      String(rank),
      h(
        "span",
        { class: "stack" },
        segment((work ?? 0) / longest, "backward"),
        segment((wait ?? 0) / longest, "forward"),
      ),
      duration(work),
      work === null ? duration(null) : signed(work - usual, duration),
      duration(wait),
      duration(step),
      size(peak),
    ]);
  return grid("Ranks", ["Rank", "", "Work", "Over median", "Waiting", "Step", "Peak memory"], rows, 2);
}

/** @returns {View} */
export function ranksView() {
  const tools = h("div", { class: "tools" });
  const [work, wait] = [new Chart("Work by rank and block"), new Chart("Waiting by rank and block")];
  /** @type {(title: string, remark: string) => HTMLElement} */
  const heading = (title, remark) => h("h3", {}, title, h("span", { class: "muted" }, remark));
  const maps = h(
    "div",
    { class: "pair" },
    h("div", {}, heading("Work", "a slow rank shows here; click a cell to go to the block"), work.element),
    h("div", {}, heading("Waiting", "time in communication, which fast ranks spend on slow ones"), wait.element),
  );
  const tables = h("div", { class: "pair" });
  const changed = changeDetector();
  let updates = 0;
  return {
    tools,
    element: h("div", { class: "ranks" }, maps, tables),
    async update(scene) {
      const { capture, state, dark, library, set } = scene;
      if (!changed(capture, state.heat, dark)) return;
      const turn = ++updates;
      const ranks = await library.ranks(capture);
      if (turn !== updates) return;
      const { blocks, summaries, collectives } = ranks;
      const { world_size, missing_ranks } = capture.summary;
      maps.hidden = blocks.length === 0 || summaries.length === 0;
      fill(tools, !maps.hidden && switches("Shading", SHADINGS, state.heat, (shading) => set({ heat: shading })));
      const listed = summaries.length > LISTED_RANKS ? `the ${LISTED_RANKS} with the most work` : "most work first";
      const blank = missing_ranks.length ? `; ${missing_ranks.length} did not report` : "";
      fill(
        tables,
        summaries.length
          ? h("div", {}, heading("Ranks", listed + blank), slowestTable(ranks))
          : h(
              "p",
              { class: "nothing" },
              "This capture is of one rank. In a distributed job, this view compares them all.",
            ),
        collectives.length > 0 &&
          h("div", {}, heading("Collectives", "per step"), collectivesTable(scene, collectives, summaries.length > 1)),
      );
      if (maps.hidden) return;
      const tablesOfHeat = heat(ranks, world_size, state.heat === "excess");
      await drawHeatmap(scene, work, blocks, tablesOfHeat.work, "--backward");
      await drawHeatmap(scene, wait, blocks, tablesOfHeat.wait, "--forward");
    },
  };
}
