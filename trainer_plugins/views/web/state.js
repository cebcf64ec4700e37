// What the user is looking at, and its form in a link.

/**
 * @typedef {object} State
 * @property {string | null} run
 * @property {string | null} capture Null follows the run's newest capture.
 * @property {string} view
 * @property {string | null} layer The selected layer; "" is the model.
 * @property {string} repeats "all" selects the layer in every repeated block, "one" only itself.
 * @property {string | null} metric Null is the capture's leading time.
 * @property {string} scope "total" or "self".
 * @property {string} group
 * @property {string} fold
 * @property {string} icicle
 * @property {string} search
 * @property {string | null} sort A column's id, after "+" for smallest first.
 * @property {string} heat What colours the heatmap of ranks.
 * @property {string | null} baseline
 * @property {string} changes Which table of the comparison shows.
 * @property {string} noise
 */

/** @type {State} */
const DEFAULTS = {
  run: null,
  capture: null,
  view: "layers",
  layer: null,
  repeats: "one",
  metric: null,
  scope: "total",
  group: "tree",
  fold: "on",
  icicle: "on",
  search: "",
  sort: null,
  heat: "excess",
  baseline: null,
  changes: "layers",
  noise: "off",
};

// TensorBoard keeps its own settings in the same fragment, as `#tab&key=value`.
const PREFIX = "layers.";

/** @param {string} hash */
export function stateFromHash(hash) {
  const given = new URLSearchParams(hash.slice(1));
  const entries = Object.entries(DEFAULTS).map(([key, value]) => [key, given.get(PREFIX + key) ?? value]);
  return /** @type {State} */ (Object.fromEntries(entries));
}

/**
 * @param {State} state
 * @param {string} address The page's address now.
 */
export function linkTo(state, address) {
  const url = new URL(address);
  const kept = url.hash
    .slice(1)
    .split("&")
    .filter((piece) => piece && !piece.startsWith(PREFIX));
  const ours = Object.entries(state)
    .filter(([key, value]) => value !== DEFAULTS[/** @type {keyof State} */ (key)])
    .map(([key, value]) => `${PREFIX}${key}=${encodeURIComponent(value ?? "")}`);
  url.hash = [...kept, ...ours].join("&");
  return url.href;
}
