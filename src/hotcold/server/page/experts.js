// For a mixture of experts: a map with a row for each layer, and a cell for each expert.
import { $ } from "./dom.js";

const map = $("picks");
let totals = null; // picks[layer][expert], when last read
let gains = []; // those that the map shows

export function forgetExperts() {
  gains = [];
  $("used").value = "";
  map.getContext("2d").clearRect(0, 0, map.width, map.height);
}

// `experts` is that of /activity. A dense model lacks it, and so does one that is not loaded.
export function countExpertsFrom(experts) {
  $("experts").hidden = !experts;
  totals = experts?.picks;
}

export function showExperts(experts) {
  const before = totals;
  countExpertsFrom(experts);
  if (!totals) return;
  const earlier = (layer, expert) => before?.[layer][expert] ?? 0; // a load starts from zero
  const gained = totals.map((row, layer) => row.map((n, expert) => n - earlier(layer, expert)));
  // Totals can fall, after a restart or from another replica.
  const all = gained.flat();
  if (!all.some((n) => n > 0) || !all.every((n) => n >= 0)) return;
  gains = gained;
  $("used").value = `${all.filter(Boolean).length} of ${all.length}`;
  draw(experts.on_gpu);
}

// A cell is a pixel, and the style sheet enlarges it. Each layer's busiest expert is solid.
function draw(onGpu) {
  Object.assign(map, { width: gains[0].length, height: gains.length }); // this also clears it
  const pen = map.getContext("2d");
  const colours = ["cpu", "gpu"].map(
    (unit) => getComputedStyle($(unit).previousElementSibling).backgroundColor,
  );
  gains.forEach((row, layer) => {
    const most = Math.max(1, ...row);
    row.forEach((picks, expert) => {
      pen.fillStyle = colours[onGpu[layer][expert]];
      pen.globalAlpha = picks / most;
      pen.fillRect(expert, layer, 1, 1);
    });
  });
}

map.addEventListener("pointermove", ({ offsetX, offsetY }) => {
  const layer = Math.floor((offsetY / map.clientHeight) * map.height);
  const expert = Math.floor((offsetX / map.clientWidth) * map.width);
  const picks = gains[layer]?.[expert];
  map.title = picks === undefined ? "" : `Layer ${layer}, expert ${expert}: picked by ${picks} tokens`;
});
