// The panel: the rate, and what the picked model has lately decoded, for all of its clients.
import { $, element } from "./dom.js";
import { countExpertsFrom, forgetExperts, showExperts } from "./experts.js";
import { activityOf } from "./server.js";

const UNITS = ["gpu", "cpu", "skipped"];
const POLL_MS = 300;
let model; // the name of the one that the strips show
let totals = []; // of each layer, when last read
let pieces = 0;
let firstPiece = 0; // when it came
let replies = 0;

function percent(work, unit) {
  return Math.round((100 * work[unit]) / (work.gpu + work.cpu + work.skipped));
}

function perUnit(value) {
  return Object.fromEntries(UNITS.map((unit) => [unit, value(unit)]));
}

function showModel(activity) {
  if (activity.model !== model || activity.layers.length !== totals.length) {
    model = activity.model;
    const strip = () => element("li", {}, ...UNITS.map((className) => element("i", { className })));
    $("layers").replaceChildren(...activity.layers.map(strip));
    for (const unit of UNITS) $(unit).value = "–";
    forgetExperts();
  }
  countFrom(activity);
}

// An answer can be about a model that was picked before, or come from a server that has restarted.
const isShown = (activity) => activity.model === model && activity.layers.length === totals.length;

function countFrom({ layers, experts }) {
  totals = layers;
  countExpertsFrom(experts);
}

function showGain(activity) {
  if (!isShown(activity)) return;
  showExperts(activity.experts);
  const before = totals;
  totals = activity.layers;
  const gained = totals.map((layer, i) => perUnit((unit) => layer[unit] - before[i][unit]));
  const sum = perUnit((unit) => gained.reduce((total, work) => total + work[unit], 0));
  // Totals can fall, after a restart or an unload, or from another replica.
  if (sum.gpu + sum.cpu <= 0 || UNITS.some((unit) => sum[unit] < 0)) return;
  for (const unit of UNITS) $(unit).value = `${percent(sum, unit)}%`;
  gained.forEach((work, i) => {
    const strip = $("layers").children[i];
    strip.title = `Layer ${i}: ${UNITS.map((u) => `${u} ${percent(work, u)}%`).join(", ")}`;
    UNITS.forEach((unit, j) => (strip.children[j].style.flexGrow = percent(work, unit)));
  });
}

export function clearUsage() {
  replies++;
  pieces = 0;
  $("usage").textContent = "";
}

// For one reply, until its signal is aborted. `start` is the activity just before it.
export async function watchActivity(start, signal) {
  if (isShown(start)) countFrom(start);
  while (!signal.aborted) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    await activityOf(model).then(showGain, () => {}); // the reply reports its own errors
  }
}

// The rate is an estimate until the reply ends, since a piece may hold several tokens.
export function countPiece() {
  if (pieces === 0) firstPiece = performance.now();
  else $("rate").value = ((1000 * pieces) / (performance.now() - firstPiece + 1)).toFixed(1);
  pieces++;
}

export function showUsage(usage, timings) {
  $("rate").value = timings.predicted_per_second.toFixed(1);
  $("usage").textContent =
    `${usage.prompt_tokens} in (${timings.cache_n} cached), ${usage.completion_tokens} out`;
  if (timings.hit_rate === null) return; // the whole model is in RAM
  const hits = Math.round(100 * timings.hit_rate);
  const megabytes = Math.round(timings.disk_bytes / 1e6);
  $("usage").textContent += `, ${hits}% RAM hits, ${megabytes} MB from disk`;
}

// For a reply that ended early. `counting` is a promise of its usage, or of null.
export async function showLateUsage(counting) {
  const reply = replies;
  const usage = await counting;
  if (!usage || reply !== replies) return;
  $("usage").textContent = `${usage.prompt_tokens} in, ${usage.completion_tokens} out`;
}

function fold(folded) {
  $("activity").hidden = folded;
  $("fold").ariaExpanded = String(!folded);
}

const phone = matchMedia("(max-height: 30rem), (max-width: 44rem)");
phone.addEventListener("change", () => fold(phone.matches));
fold(phone.matches);
$("fold").addEventListener("click", () => fold(!$("activity").hidden));
document.addEventListener("connected", ({ detail }) => showModel(detail));
