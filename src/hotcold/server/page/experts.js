// For a mixture of experts: a map with a row for each layer, and a cell for each expert.
import { $ } from "./dom.js";

const map = $("picks");
let totals = null; // picks[layer][expert], when last read
let gains = []; // those that the map shows

// `experts` is that of /activity, which a dense model lacks.
export function showExperts(experts) {
  $("experts").hidden = !experts;
  const before = totals;
  totals = experts?.picks;
  if (!totals || before?.length !== totals.length) return;
  const gained = totals.map((row, layer) => row.map((n, expert) => n - before[layer][expert]));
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
