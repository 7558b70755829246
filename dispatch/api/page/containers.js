// The list of containers, and how a container stands.

import { href } from "./address.js";
import { h } from "./dom.js";
import { choices, filterBox, inForce, list, teamInForce } from "./lists.js";
import { badge, batchLink, containerLink, heading, instanceLink, link, time } from "./parts.js";
import { get } from "./requests.js";
import { causeInWords, counted, dollars, sentence, whyItEnded } from "./words.js";

const MAX_NAMES = 5;
const LABELS = { blocked: "waiting for others" };

export const isOver = ({ state }) => ["Complete", "Cancelled"].includes(state);

export function statusOf(it) {
  if (it.exit_code === 0) return "succeeded";
  if (isOver(it)) return (it.ending?.cause ?? "cancelled") === "cancelled" ? "cancelled" : "failed";
  if (it.state === "Queued") return it.phase ?? "waiting";
  if (it.priority === 0) return "stopping";
  return it.instance ? it.phase : it.state === "Locked" ? "starting" : "running";
}

/** Why it waits, where it runs, or why it ended. */
export function explain(it) {
  if (isOver(it)) return it.ending && sentence(whyItEnded(it.ending));
  if (it.unmet_dependencies) return `Waiting for ${dependencies(it)} to succeed`;
  return sentence(it.scheduling_status ?? "");
}

function dependencies({ after, array_index: index, unmet_dependencies: unmet }) {
  const names = after.slice(0, MAX_NAMES).map((name) => name.replace("{index}", index));
  const listed = names.join(", ") + (after.length > MAX_NAMES ? ", …" : "");
  return unmet < after.length ? `${unmet} of ${listed}` : listed;
}

export async function containers({ options }, status) {
  const [found, others] = await Promise.all([
    get("dashboard/containers", options),
    options.q && otherMatches(options.q, status),
  ]);
  // The scheduler's own list has no costs, and nothing that has ended.
  const isStored = status.standalone && !("waiting_for" in options);
  const columns = [
    { title: "Name", sort: "name", cell: nameOf },
    status.standalone && { title: "Batch", sort: "batch", cell: (it) => batchLink(it, status) },
    { title: "Status", sort: "status", cell: (it) => badge(statusOf(it)) },
    { title: "Detail", kind: "wide", cell: explain },
    { title: "Priority", sort: "-priority", kind: "number", cell: priorityOf },
    { title: "Submitted", sort: "-submitted", cell: (it) => time(it.created_at) },
    isStored && { title: "Ended", sort: "-ended", cell: (it) => time(it.finished_at) },
    isStored && { title: "Cost", sort: "-cost", kind: "number", cell: (it) => dollars(it.cost) },
  ];
  const statuses = status.standalone
    ? ["waiting", "blocked", "running", "succeeded", "failed", "cancelled"]
    : ["waiting", "running"];
  const content = [
    heading("Containers"),
    h(
      "div.controls",
      filterBox("Filter by name, UUID or batch", options),
      choices("status", options, [[null, "all"], ...statuses.map((it) => [it, LABELS[it] ?? it])]),
      filtersInForce(options),
    ),
    others || null,
    list(found, options, (it) => it.uuid, columns, "No container matches."),
  ];
  return { title: "Containers", content };
}

export const priorityOf = (it) => String(it.submitted_priority ?? it.priority);

const nameOf = (it) => [
  containerLink(it),
  it.array_index != null && h("span.muted", ` [${it.array_index}]`),
];

const filtersInForce = (options) => [
  teamInForce(options),
  "batch" in options && inForce(`batch ${options.batch || "none"}`, "batch", "step"),
  "step" in options && inForce(`step ${options.step || "unnamed"}`, "step"),
  "cause" in options && inForce(causeInWords(options), "cause", "exit_code"),
  "waiting_for" in options && inForce(options.waiting_for, "waiting_for"),
];

/** The batches and instances that a search also finds. */
async function otherMatches(q, status) {
  const [batches, instances] = await Promise.all([
    status.standalone && get("dashboard/batches", { q }),
    status.may.operate && get("dashboard/instances", { q }),
  ]);
  const line = (found, page, words, show) =>
    found.count > 0 &&
    h(
      "p.examples",
      link(href(page, "", { q }), `Also ${counted(found.count, ...words)}:`),
      found.items.slice(0, MAX_NAMES).map(show),
    );
  return [
    line(batches, "batches", ["batch", "batches"], (it) => batchLink(it, status)),
    line(instances, "instances", ["instance"], (it) => instanceLink(it.instance)),
  ];
}
