// The row of tabs, and the view that is open.
import { changeDetector, fill, h } from "../dom.js";
import { compareView } from "./compare.js";
import { layersView } from "./layers.js";
import { memoryView } from "./memory.js";
import { ranksView } from "./ranks.js";
import { trendsView } from "./trends.js";

/** @import { Part, Scene, View } from "../types.js" */

/** @type {[name: string, title: string, create: (scene: Scene) => View][]} */
const VIEWS = [
  ["layers", "Layers", layersView],
  ["memory", "Memory", memoryView],
  ["ranks", "Ranks", ranksView],
  ["trends", "Trends", trendsView],
  ["compare", "Compare", compareView],
];

/** @returns {Part} */
export function workspace() {
  const bar = h("nav", { class: "bar" });
  const panel = h("div", { role: "tabpanel" });
  const element = h("div", { class: "workspace" }, bar, panel);
  /** @type {Map<string, View>} */
  const opened = new Map();
  const changed = changeDetector();
  /** @type {Scene | undefined} */
  let current;

  new ResizeObserver(() => element.style.setProperty("--bar-height", `${bar.offsetHeight}px`)).observe(bar);
  addEventListener("keydown", (event) => {
    if (event.target instanceof HTMLInputElement || event.ctrlKey || event.metaKey) return;
    const search = bar.querySelector("input[type=search]");
    if (event.key === "Escape") current?.set({ layer: null });
    if (event.key === "/" && search instanceof HTMLInputElement) {
      event.preventDefault();
      search.select();
    }
  });

  return {
    element,
    update(scene) {
      current = scene;
      const [chosen, , create] = VIEWS.find(([name]) => name === scene.state.view) ?? VIEWS[0];
      const view = opened.get(chosen) ?? create(scene);
      opened.set(chosen, view);
      if (changed(view)) {
        const tabs = VIEWS.map(([name, title]) => {
          const onclick = () => scene.set({ view: name });
          return h("button", { role: "tab", name, "aria-selected": String(name === chosen), onclick }, title);
        });
        fill(bar, h("div", { role: "tablist" }, tabs), view.tools);
        fill(panel, view.element);
      }
      return view.update(scene);
    },
  };
}
