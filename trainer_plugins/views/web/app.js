// Holds the state, loads the capture that it names, and hands both to the parts of the page.
import { changeDetector, fill, h } from "./dom.js";
import { DamagedReport, Library } from "./library.js";
import { emptyState } from "./parts/empty.js";
import { findings } from "./parts/findings.js";
import { glance } from "./parts/glance.js";
import { picker } from "./parts/picker.js";
import { trust } from "./parts/trust.js";
import { linkTo, stateFromHash } from "./state.js";
import { workspace } from "./views/workspace.js";

/** @import { State } from "./state.js" */
/** @import { Host, Listing, Scene } from "./types.js" */

const POLL_MS = 4000;
// Safari throws if the address changes more than 100 times in 10 seconds, which a held arrow key would do.
const ADDRESS_DELAY_MS = 120;

class App {
  #host;
  #library;
  #state;
  /** @type {Listing} */
  #listing = { runs: [], newest: null, problems: [] };
  /** What went wrong, by where it did. @type {Map<string, string>} */
  #errors = new Map();
  #parts = [picker(), findings(), glance(), trust(), workspace()];
  #alerts = h("div", { class: "alerts", role: "alert" });
  #page = h("main");
  #renders = 0;
  #addressTimer = 0;
  #changed = { filled: changeDetector(), alerts: changeDetector() };

  /** @param {Host} host */
  constructor(host) {
    this.#host = host;
    this.#library = new Library(host);
    this.#state = stateFromHash(host.window.location.hash);
  }

  async start() {
    const listed = this.#relist(false);
    await this.#host.styled;
    fill(this.#page, h("p", { class: "empty muted" }, "Looking for captures…"));
    document.documentElement.lang = "en";
    fill(document.body, this.#alerts, this.#page);
    await listed;
    this.#host.window.addEventListener("hashchange", () => this.#followAddress());
    new MutationObserver(() => this.#render()).observe(document.documentElement, { attributeFilter: ["class"] });
    await this.#render();
    if (this.#host.live) this.#poll();
  }

  #followAddress() {
    const linked = stateFromHash(this.#host.window.location.hash);
    if (linked.run !== null) this.#set(linked);
  }

  async #poll() {
    // TensorBoard hides the frame of a tab that is not the chosen one.
    if (!document.hidden && innerWidth > 0 && (await this.#relist(true))) await this.#render();
    setTimeout(() => this.#poll(), POLL_MS);
  }

  /**
   * Asks which captures there are, and says whether that has changed.
   * @param {boolean} check
   */
  async #relist(check) {
    try {
      const listing = await this.#library.listing(check);
      const recovered = this.#errors.delete("listing");
      if (!recovered && JSON.stringify(listing) === JSON.stringify(this.#listing)) return false;
      this.#listing = listing;
      return true;
    } catch (error) {
      this.#report("listing", `The list of captures did not load, so new ones do not appear. ${messageOf(error)}`);
      return false;
    }
  }

  /**
   * @param {Partial<State>} change
   * @param {boolean} reveal
   */
  #set(change, reveal = false) {
    this.#state = { ...this.#state, ...change };
    this.#errors.delete("view");
    clearTimeout(this.#addressTimer);
    this.#addressTimer = setTimeout(() => {
      const { history, location } = this.#host.window;
      if (innerWidth > 0) history.replaceState(history.state, "", linkTo(this.#state, location.href));
    }, ADDRESS_DELAY_MS);
    this.#render(reveal);
  }

  /** @param {string[]} layers */
  #show(layers) {
    const repeats = layers.length > 1 ? "all" : "one";
    this.#set({ view: "layers", group: "tree", search: "", layer: layers[0], repeats }, true);
  }

  /** @param {unknown} error */
  #fail(error) {
    this.#report("view", `Part of this page did not load. ${messageOf(error)}`);
  }

  /**
   * @param {string} where
   * @param {string} message
   */
  #report(where, message) {
    this.#errors.set(where, message);
    this.#drawAlerts();
  }

  #drawAlerts() {
    const lines = [...this.#errors.values(), ...this.#listing.problems];
    if (!this.#changed.alerts(lines.join("\n"))) return;
    const [shown, rest] = [lines.slice(0, 3), lines.slice(3)].map((some) => some.map((line) => h("p", {}, line)));
    fill(this.#alerts, shown, rest.length > 0 && h("details", {}, h("summary", {}, `${rest.length} more`), rest));
  }

  /** The run and the capture that the state names, or else the newest. */
  #chosen() {
    const { runs, newest } = this.#listing;
    const { run: name, capture: id } = this.#state;
    const run = runs.find((run) => run.name === name) ?? runs.find((run) => run.name === newest);
    if (!run) return null;
    const pinned = run.captures.find((entry) => entry.id === id);
    if ((name !== null && name !== run.name) || (id !== null && !pinned)) {
      this.#report("view", "The capture that was asked for is not here, so this is the newest one.");
    }
    // Without this, the page would jump between two runs that are both being written.
    this.#state = { ...this.#state, run: run.name, capture: pinned?.id ?? null };
    return { run, entry: pinned ?? run.captures.find(({ id }) => id === run.newest.id) ?? run.newest };
  }

  /** @returns {Promise<void>} */
  async #render(reveal = false) {
    const turn = ++this.#renders;
    const chosen = this.#chosen();
    this.#drawAlerts();
    if (!chosen) {
      if (this.#changed.filled(false)) fill(this.#page, emptyState(this.#host.live));
      return;
    }
    this.#page.setAttribute("aria-busy", "true");
    try {
      const capture = await this.#library.capture(chosen.entry);
      if (turn !== this.#renders) return;
      const state = this.#state;
      /** @type {Scene} */
      const scene = {
        ...chosen,
        capture,
        state,
        reveal,
        metric: state.metric !== null && capture.measured(state.metric) ? state.metric : capture.leadingMetric,
        dark: document.documentElement.classList.contains("dark"),
        library: this.#library,
        listing: this.#listing,
        set: (change) => this.#set(change),
        show: (layers) => this.#show(layers),
        fail: (error) => this.#fail(error),
      };
      if (this.#changed.filled(true)) this.#page.replaceChildren(...this.#parts.map((part) => part.element));
      for (const part of this.#parts) Promise.resolve(part.update(scene)).catch(scene.fail);
    } catch (error) {
      if (error instanceof DamagedReport && (await this.#relist(false))) return await this.#render();
      this.#fail(error);
    } finally {
      if (turn === this.#renders) this.#page.removeAttribute("aria-busy");
    }
  }
}

/** @param {unknown} error */
function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/** @param {Host} host */
export function start(host) {
  return new App(host).start();
}
