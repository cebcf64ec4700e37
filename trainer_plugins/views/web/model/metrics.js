// What each metric is called, its unit, and how the rates follow from the sums.
import * as units from "./units.js";

export const PHASES = ["data", "forward", "backward", "recompute", "optimizer", "communication", "other"];

/** @typedef {{title: string, format: (value: number | null) => string, help: string}} Description */

/** @type {Record<string, [title: string, format: Description["format"], help: string]>} */
const METRICS = {
  device_us: ["Device time", units.duration, "Time in kernels, copies and memsets on the accelerator"],
  host_us: ["Host time", units.duration, "Wall time on the CPU"],
  sync_us: ["Sync time", units.duration, "Host time spent blocked on the device"],
  flops: ["FLOPs", units.flops, "2 per multiply-add of matmul-class work, in the counted step"],
  bytes: ["Bytes moved", units.size, "What ops read and wrote in the counted step"],
  timed_flops: ["Timed FLOPs", units.flops, "FLOPs of the timed steps"],
  timed_bytes: ["Timed bytes", units.size, "What ops read and wrote in the timed steps"],
  ops: ["Ops", units.count, "Operator calls in the counted step"],
  uncounted: ["Uncounted", units.count, "Calls of ops that have no FLOP formula"],
  kernels: ["Kernels", units.count, "Kernels, copies and memsets launched"],
  retained_bytes: ["Retained", units.size, "Memory allocated in forward and still alive when backward starts"],
  allocated_bytes: ["Allocated", units.size, "All memory allocated, freed or not"],
  at_peak_bytes: ["At peak", units.size, "Memory held at the step's peak"],
  param_bytes: ["Parameters", units.size, "Size of the parameters"],
  grad_bytes: ["Gradients", units.size, "Size of the gradients"],
  optimizer_bytes: ["Opt. state", units.size, "Size of the optimizer's state"],
  cpu_us: ["CPU time", units.duration, "CPU time over all of torch's threads"],
  cycles: ["Cycles", units.count, "CPU cycles"],
  instructions: ["Instructions", units.count, "CPU instructions"],
  cache_misses: ["Cache misses", units.count, "CPU cache misses"],
  page_faults: ["Page faults", units.count, "Page faults"],
  flops_per_s: ["FLOP/s", units.flopRate, "Timed FLOPs over the time that they took"],
  bytes_per_s: ["Bandwidth", units.byteRate, "Timed bytes over the time that they took"],
  ipc: ["IPC", units.ratio, "Instructions per cycle"],
  step_us: ["Step time", units.duration, "Wall time of one step"],
  peak_bytes: ["Peak memory", units.size, "The most memory in use during the step"],
};

/** The metrics that add up, in the order of menus. */
export const SUMS = Object.keys(METRICS).slice(0, Object.keys(METRICS).indexOf("flops_per_s"));

/**
 * @param {string} metric
 * @returns {Description}
 */
export function describe(metric) {
  if (Object.hasOwn(METRICS, metric)) {
    const [title, format, help] = METRICS[metric];
    return { title, format, help };
  }
  const format = metric.endsWith("_bytes") ? units.size : metric.endsWith("_us") ? units.duration : units.count;
  return { title: metric, format, help: `The custom cost ${metric}` };
}

/**
 * @param {string} metric
 * @param {string} time The capture's leading time.
 * @returns {[top: string, bottom: string, factor: number] | null}
 */
export function quotient(metric, time) {
  if (metric === "flops_per_s") return ["timed_flops", time, 1e6];
  if (metric === "bytes_per_s") return ["timed_bytes", time, 1e6];
  return metric === "ipc" ? ["instructions", "cycles", 1] : null;
}

/** @param {string} name A phase, a kind of memory or a kind of finding. */
export function sentenceCase(name) {
  return name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");
}

/** @param {string} layer */
export function layerTitle(layer) {
  return layer === "" ? "(model)" : layer;
}
