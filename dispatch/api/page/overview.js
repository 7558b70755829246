// The first page: the figures, the pool, why containers wait, what has failed, and the batches.

import { href } from "./address.js";
import { costOf, countColumn, failures, group, keyOfBatch, progress } from "./batches.js";
import { h } from "./dom.js";
import { tiles } from "./figures.js";
import { batchLink, inBatch, link, listLink, panel, table } from "./parts.js";
import { pool } from "./pool.js";
import { get } from "./requests.js";
import { counted, number, sentence } from "./words.js";

export async function overview(_, status) {
  const it = await get("dashboard/overview");
  const content = [
    it.store_error && h("p.problem", sentence(it.store_error)),
    h("div.tiles", tiles(it)),
    h(
      it.pool ? "div.overview" : "div",
      h(
        it.pool ? "div.stack" : "div.tiles",
        panel("Waiting", waiting(it)),
        it.failures && panel("Failed", failed(it, status)),
        it.batches && panel("Batches", batches(it.batches, status)),
      ),
      it.pool && h("section.stack", { "aria-label": "Instances" }, pool(it.pool)),
    ),
  ];
  return { title: "Overview", content };
}

function waiting({ waiting: reasons, counts }) {
  const groups = reasons.map(({ reason, count, first }) => ({
    reason,
    count,
    options: { waiting_for: reason },
    examples: first,
  }));
  if (counts?.blocked) {
    const reason = "waiting for other containers to succeed";
    groups.push({ reason, count: counts.blocked, options: { status: "blocked" }, examples: [] });
  }
  const explained = groups.reduce((sum, { count }) => sum + count, 0);
  return [
    groups.map(group),
    counts?.waiting > explained &&
      h("p", listLink({ status: "waiting" }, `${number(counts.waiting)} waiting in all`)),
    !groups.length &&
      !counts?.waiting &&
      h("p.muted", counts ? "Nothing is waiting." : "Not known yet."),
  ];
}

const failed = ({ failures: causes, counts }, status) => [
  failures(causes, status),
  h(
    "p.examples",
    counts.failed
      ? listLink({ status: "failed" }, `${number(counts.failed)} failed in all`)
      : h("span.muted", "No failure is on record."),
    counts.cancelled > 0 &&
      listLink({ status: "cancelled" }, `${number(counts.cancelled)} cancelled`),
  ),
];

function batches({ items, count }, status) {
  if (!count) return h("p.muted", "Nothing has been submitted.");
  return [
    table(items, keyOfBatch, [
      { title: "Name", cell: (it) => batchLink(it, status) },
      { title: "Progress", cell: progress },
      countColumn("failed", (it) => inBatch(it, status)),
      { title: "Cost", kind: "number", cell: costOf },
    ]),
    count > items.length &&
      h("p", link(href("batches"), `All ${counted(count, "batch", "batches")}`)),
  ];
}
