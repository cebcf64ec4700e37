// Communication by collective: calls, bytes moved and time waited.
import { count, DASH, duration, size } from "../model/units.js";
import { layerLink } from "./controls.js";
import { grid } from "./figures.js";

/** @import { Collective, Scene } from "../types.js" */

const LISTED = 50;

/**
 * @param {Scene} scene
 * @param {Collective[]} collectives
 * @param {boolean} extremes Whether to name the rank that waited longest.
 */
export function collectivesTable(scene, collectives, extremes) {
  const rows = collectives
    .toSorted((a, b) => (b.wait_us ?? 0) - (a.wait_us ?? 0))
    .slice(0, LISTED)
    .map(({ collective, layer, calls, bytes, wait_us, max_wait_us, max_rank }) => [
      collective,
      layerLink(scene, [layer]),
      count(calls),
      size(bytes),
      duration(wait_us),
      ...(extremes ? [duration(max_wait_us), String(max_rank ?? DASH)] : []),
    ]);
  const titles = ["Collective", "Layer", "Calls", "Bytes", "Waited", ...(extremes ? ["Longest", "On rank"] : [])];
  const table = grid("Collectives", titles, rows, 2);
  if (collectives.length > LISTED) table.createCaption().append(`The ${LISTED} longest of ${collectives.length}.`);
  return table;
}
