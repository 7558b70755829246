// The pool as a whole, and each instance drawn with what fills it.

import { href } from "./address.js";
import { h } from "./dom.js";
import { badge, colourOf, instanceLink, link, piece, swatch } from "./parts.js";
import {
  counted,
  dollars,
  duration,
  inPlainWords,
  number,
  percent,
  sentence,
  size,
} from "./words.js";

export function pool({ count, listing, conditions, cards, squares }) {
  const hasMap = squares.length > cards.length;
  const legend = Object.entries(conditions).map(([status, count]) =>
    link(href("instances", "", { status }), square(status), `${number(count)} ${status}`),
  );
  return [
    h(
      "div.heading",
      h("h2", "Instances"),
      h("nav.legend", { "aria-label": "By condition" }, legend),
    ),
    hasMap && map(squares, count),
    cards.length
      ? [barsLegend(), h("div.cards", { "data-key": "cards" }, cards.map(card))]
      : h("p.panel.muted", noInstances({ listing })),
    hasMap &&
      h("p", { "data-key": "all" }, link(href("instances"), `All ${counted(count, "instance")}`)),
  ];
}

export const noInstances = ({ listing }) =>
  ({
    complete: "No instances, so nothing is being paid for.",
    lagging: "The cloud lists no instances, but may be slow to list one bought before the restart.",
    failed: "It is unknown which instances exist, until the cloud has listed them.",
  })[listing];

const square = (condition) => h("i.square", { "data-condition": condition });

/** Tab stops at the first square, and the arrow keys go to the others. */
function map(squares, count) {
  const dot = ([id, condition, cpu], index) => {
    const title = `${id || "ordered"}: ${condition}, ${percent(cpu)} of its CPU claimed`;
    return h("a.square", {
      href: id ? href("instance", id) : href("instances", "", { status: condition }),
      "data-key": id,
      "data-condition": condition,
      "aria-label": title,
      title,
      tabindex: index ? -1 : 0,
      style: { "--full": cpu },
    });
  };
  const some =
    count > squares.length &&
    ` These are ${number(squares.length)} of ${number(count)}, and any in trouble come first.`;
  return h(
    "div.panel",
    { "data-key": "map" },
    h("nav.map", { "aria-label": "Map of the pool", onkeydown: moveInMap }, squares.map(dot)),
    h(
      "small.muted",
      "A square for each instance. A running one is fainter the more CPU it has free.",
      some,
    ),
  );
}

function moveInMap(event) {
  const squares = [...event.currentTarget.children];
  const row = squares.filter((it) => it.offsetTop === squares[0].offsetTop).length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -row, ArrowDown: row }[event.key];
  if (!step) return;
  event.preventDefault();
  squares[squares.indexOf(event.target) + step]?.focus();
}

export const barsLegend = () =>
  h(
    "p.legend.muted",
    { "data-key": "legend" },
    "Bars, in each batch's colour:",
    ["starting", "running", "stopping"].map((phase) =>
      h(
        "span",
        h("i.swatch.piece", { "data-phase": phase, style: { "--colour": colourOf() } }),
        phase,
      ),
    ),
    h("span", swatch("var(--daemon)"), "daemon"),
  );

function card(instance) {
  const { instance: id, arvados_instance_type: type, price } = instance;
  const containers = counted(instance.running_container_uuids.length, "container");
  return h(
    "article.panel",
    { "data-key": instance.key, "aria-label": id || "ordered" },
    h("div.heading", h("h3", id ? instanceLink(id) : "ordered"), badge(instance.condition)),
    h(
      "p.muted",
      `${type} · ${dollars(price)}/h · `,
      id ? link(href("instance", id), containers) : containers,
    ),
    bars(instance),
    notes(instance),
  );
}

export function bars({ capacity, free, claims }) {
  const shares = (amount) =>
    claims.filter((it) => it[amount]).map((it) => holder(it, it[amount] / capacity[amount]));
  const devices = capacity.gpus.map((device) => {
    const claim = claims.find((it) => it.gpus.includes(device));
    const part = 1 / capacity.gpus.length;
    return claim ? holder(claim, part) : piece(part, "transparent");
  });
  const row = (name, pieces, used, total) => [
    h("span.muted", name),
    h("div.bar", pieces),
    h("span.muted", `${used} / ${total}`),
  ];
  const ram = size(capacity.ram);
  const ramUsed = parseFloat(ram.replace(",", "")) * (1 - free.ram / capacity.ram) || 0;
  return h(
    "div.bars",
    row("CPU", shares("vcpus"), number(capacity.vcpus - free.vcpus, 1), capacity.vcpus),
    row("RAM", shares("ram"), number(ramUsed, ramUsed < 10 ? 1 : 0), ram),
    devices.length > 0 && row("GPU", devices, devices.length - free.gpus.length, devices.length),
  );
}

function holder({ container_uuid: uuid, name, batch, daemon, phase }, part) {
  const label = daemon ?? (name || uuid);
  const title = `${daemon ? "daemon " : ""}${label}: ${phase}`;
  return piece(
    part,
    daemon ? "var(--daemon)" : colourOf(batch),
    // The instance's own page lists the same containers for the keyboard.
    {
      href: uuid && href("container", uuid),
      tabindex: -1,
      "data-key": label,
      "data-phase": phase,
      title,
    },
    h("span", daemon ?? name),
  );
}

export function notes(instance) {
  // An instance that is booting is expected not to answer.
  const booting = ["booting", "unknown"].includes(instance.worker_state);
  const down = instance.daemons.filter((daemon) => !daemon.ready && (daemon.detail || !booting));
  const stopping = instance.claims.filter(
    (claim) => claim.container_uuid && claim.phase === "stopping",
  );
  const { shutdown_reason: leaving, drain_reason: draining } = instance;
  const texts = [
    stopping.length > 0 && `${counted(stopping.length, "container")} stopping`,
    leaving &&
      `Leaving for ${duration(Math.round(instance.leaving_for))}: ${inPlainWords(leaving)}`,
    instance.destroy_refused && "The cloud fails to destroy it, so it is still paid for",
    !leaving && draining && `Draining: ${inPlainWords(draining)}`,
    !booting && sentence(instance.probe_error),
    ...down.map(({ name, detail }) => `Daemon ${name} is not ready${detail && `: ${detail}`}`),
  ];
  return (
    texts.some(Boolean) &&
    h(
      "div.notes",
      texts.filter(Boolean).map((text) => h("p", text)),
    )
  );
}
