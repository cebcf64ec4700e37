// The entry point of the HTML file, which holds every answer of the server as gzipped base64.
import { start } from "./app.js";
import { h } from "./dom.js";

/** @param {string} path */
function unpack(path) {
  const holder = document.getElementById(path);
  if (!holder) throw new Error("This file does not hold that part. Open the run in TensorBoard to see it.");
  const text = atob(holder.textContent ?? "");
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

const darkness = matchMedia("(prefers-color-scheme: dark)");
const followTheme = () => document.documentElement.classList.toggle("dark", darkness.matches);
darkness.addEventListener("change", followTheme);
followTheme();

start({
  live: false,
  window,
  styled: Promise.resolve(),
  read: async (path) => unpack(path).json(),
  loadPlotly: async () => document.head.append(h("script", {}, await unpack("plotly.min.js").text())),
});
