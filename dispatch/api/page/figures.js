// The overview's row of figures: three plots, and the cost.

import { href } from "./address.js";
import { h } from "./dom.js";
import { link, panel, piece, swatch } from "./parts.js";
import { dollars, duration, number, percent } from "./words.js";

const [AT, WAITING, RUNNING, INSTANCES, PRICE] = [0, 1, 2, 3, 4];
const MIN_SPAN = 60;
const COST_PARTS = [
  ["containers", "containers", "var(--good)"],
  ["boot", "boot", "var(--accent)"],
  ["idle", "idle or unclaimed", "var(--warn)"],
];
const FORMULA =
  "A container pays the mean of the shares that it claims of its VM's CPU, RAM and GPUs. So on a " +
  "VM with all its CPU and a quarter of its RAM claimed, 37.5% of the price is unclaimed.";

/** A caller who sees only one team gets no `pool` and no `history`. */
export function tiles({ counts, pool, history, bill, spent }) {
  const containers = (status, colour) =>
    figure(
      counts && number(counts[status] ?? 0),
      href("containers", "", { status }),
      swatch(colour),
      status,
    );
  const [running, waiting] = ["var(--good)", "var(--warn)"];
  return [
    panel(
      "Containers",
      h("p.figures", containers("running", running), containers("waiting", waiting)),
      plot(history, number, [WAITING, waiting], [RUNNING, running]),
    ),
    pool && poolTiles(pool, history),
    bill && panel("Cost", billed(bill, pool)),
    spent != null &&
      panel("Cost", h("p", figure(dollars(spent), null, "since the service started"))),
  ];
}

function poolTiles({ count, price, claimed }, history) {
  const parts = Object.entries(claimed).filter(([, part]) => part > 0);
  const words = [
    count === 1 ? "VM" : "VMs",
    ...parts.map(([it, part]) => `${it} ${percent(part)}`),
  ];
  const byPrice = href("instances", "", { sort: "-price" });
  return [
    panel(
      "Pool",
      h(
        "p.figures",
        figure(count == null ? null : number(count), href("instances"), words.join(" · ")),
      ),
      plot(history, number, [INSTANCES, "var(--accent)"]),
    ),
    panel(
      "Price",
      h("p.figures", figure(price == null ? null : dollars(price), byPrice, "an hour")),
      plot(history, dollars, [PRICE, "var(--price)"]),
    ),
  ];
}

const billed = (bill, showParts) => [
  h("p", figure(dollars(bill.total), href("batches", "", { sort: "-cost" }), "so far")),
  showParts &&
    h(
      "div.bar.thin",
      COST_PARTS.map(([name, , colour]) => piece(bill[name] / bill.total || 0, colour)),
    ),
  showParts &&
    h(
      "ul.bill",
      COST_PARTS.map(([name, label, colour]) =>
        h("li", h("span.muted", swatch(colour), label), dollars(bill[name])),
      ),
    ),
  h("details.muted", h("summary", "How it is divided"), FORMULA),
];

/** A `value` of null is unknown. */
function figure(value, to, ...unit) {
  const content = [h("b", value ?? "unknown"), " ", unit];
  return h("span.figure", to ? link(to, content) : content);
}

function plot(all = [], format, ...series) {
  const history = all.filter((point) => point[series[0][0]] != null);
  if (!history.length) return null;
  const end = all.at(-1)[AT];
  const span = Math.max(end - history[0][AT], MIN_SPAN);
  const peak = Math.max(...series.flatMap(([column]) => history.map((point) => point[column])));
  const x = (point) => (100 - (100 * (end - point[AT])) / span).toFixed(2);
  const y = (value) => (98 - (94 * value) / (peak || 1)).toFixed(1);
  const paths = series.map(([column, colour]) => {
    const line = history.map((point) => `${x(point)},${y(point[column])}`).join(" ");
    const style = { "--colour": colour };
    return [
      h("path.area", { d: `M${x(history[0])},100 ${line} V100 Z`, style }),
      h("path.line", { d: `M${line}`, style }),
    ];
  });
  return [
    h(
      "svg.plot",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
      paths,
    ),
    h(
      "p.axis",
      h("span", `${duration(span)} ago`),
      h("span", `peak ${format(peak)}`),
      h("span", "now"),
    ),
  ];
}
