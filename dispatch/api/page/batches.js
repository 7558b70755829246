// The list of batches, and one batch with its steps and failures.

import { cancelBatch, retryBatch } from "./actions.js";
import { h } from "./dom.js";
import { choices, filterBox, list, teamInForce } from "./lists.js";
import { batchLink, containerLink, count, facts, heading, inBatch, listLink } from "./parts.js";
import { panel, piece, table, time } from "./parts.js";
import { get } from "./requests.js";
import { batchUse } from "./use.js";
import { causeInWords, date, dollars, number, sentence } from "./words.js";

// In the order of a progress bar. Those that are blocked are among those that wait.
const STATUSES = ["succeeded", "failed", "cancelled", "running", "waiting"];
const PRUNED = "Its containers have been deleted, after Dispatch.Retention";

export const keyOfBatch = (it) => JSON.stringify([it.team, it.batch]);
export const totalOf = (counts) => STATUSES.reduce((sum, it) => sum + (counts[it] ?? 0), 0);
export const costOf = ({ cost }) => dollars(cost);

export function progress({ counts }) {
  const present = STATUSES.filter((it) => counts[it]);
  const label = present.map((it) => `${number(counts[it])} ${it}`).join(", ");
  if (!label) return h("span.muted", { title: PRUNED }, "deleted");
  return h(
    "div.bar.thin",
    { role: "img", "aria-label": label, title: label },
    present.map((it) => piece(counts[it] / totalOf(counts), `var(--${it})`)),
  );
}

export const budget = (it) =>
  it && [
    h(
      it.spent >= it.budget ? "span.bad" : "span",
      `${dollars(it.spent)} spent of ${dollars(it.budget)}`,
    ),
    h(
      "div.bar.thin",
      piece(Math.min(it.spent / it.budget, 1), `var(--${it.spent >= it.budget ? "bad" : "good"})`),
    ),
  ];

/** `selecting` gives the options that list an item's containers. */
export function countColumn(name, selecting) {
  const cell = (it) =>
    name === "containers"
      ? count(totalOf(it.counts), selecting(it))
      : count(
          it.counts[name],
          { ...selecting(it), status: name },
          name === "failed" ? "b.bad" : "span",
        );
  return { title: sentence(name), kind: "number", cell };
}

export async function batches({ options }, status) {
  const found = await get("dashboard/batches", options);
  const counting = (name) => countColumn(name, (it) => inBatch(it, status));
  const columns = [
    { title: "Name", sort: "name", cell: (it) => batchLink(it, status) },
    status.has_teams && { title: "Team", sort: "team", cell: (it) => it.team },
    { title: "Progress", cell: progress },
    { ...counting("containers"), sort: "-containers" },
    ...["waiting", "running", "succeeded"].map(counting),
    { ...counting("failed"), sort: "-failed" },
    counting("cancelled"),
    { title: "Submitted", sort: "-submitted", cell: (it) => time(it.submitted_at) },
    { title: "Cost", sort: "-cost", kind: "number", cell: costOf },
  ];
  const having = ["waiting", "running", "failed"].map((it) => [it, `with any ${it}`]);
  const content = [
    heading("Batches"),
    h(
      "div.controls",
      filterBox("Filter by name", options),
      choices("status", options, [[null, "all"], ...having]),
      teamInForce(options),
    ),
    list(found, options, keyOfBatch, columns, "No batch matches."),
  ];
  return { title: "Batches", content };
}

export async function batch({ subject: name, options }, status) {
  const found = await get("dashboard/batch", { batch: name, team: options.team });
  const title = name || "No batch";
  const [it, ...others] = found.items;
  if (!it) return { title, content: [heading(title), h("p", "There is no such batch.")] };
  if (others.length) {
    const lines = found.items.map((it) =>
      h("p", batchLink(it, status), ` of ${it.team || "no team"}`),
    );
    return {
      title,
      content: [heading(title), panel("Several teams have a batch of this name", lines)],
    };
  }
  const [{ counts }, selected] = [it, inBatch(it, status)];
  const budgets = await get("dispatch/v1/budgets", { team: selected.team });
  const isActive = Boolean(counts.waiting || counts.running);
  const stepColumns = [
    { title: "Step", cell: (it) => listLink({ ...selected, step: it.step }, it.step || "unnamed") },
    { title: "Progress", cell: progress },
    ...["containers", ...STATUSES.toReversed()].map((name) =>
      countColumn(name, ({ step }) => ({ ...selected, step })),
    ),
  ];
  const content = [
    heading(title),
    h(
      "p.buttons",
      status.may.cancel && isActive && cancelBatch(it),
      status.may.write && Boolean(counts.failed || counts.cancelled) && retryBatch(it),
    ),
    panel(
      "Progress",
      totalOf(counts) ? [progress(it), tally(counts, selected)] : h("p", `${PRUNED}.`),
      facts({
        Team: it.team,
        Submitted: date(it.submitted_at),
        Cost: costOf(it),
        Budget: budget(budgets.items.find((each) => each.batch === name && each.team === it.team)),
      }),
    ),
    found.steps.length > 1 &&
      panel(
        "Steps",
        table(found.steps, (it) => it.step, stepColumns),
      ),
    found.failures.length > 0 && panel("Failed", failures(found.failures, status)),
    batchUse(found.sizes),
  ];
  return { title, content, state: `${isActive}` };
}

const tally = (counts, selected) =>
  h(
    "p.examples",
    listLink(selected, `${number(totalOf(counts))} in all`),
    [...STATUSES, "blocked"]
      .filter((it) => counts[it])
      .map((it) =>
        listLink(
          { ...selected, status: it },
          h("i.swatch", { style: { "--colour": `var(--${it}, var(--waiting))` } }),
          `${number(counts[it])} ${it === "blocked" ? "of them waiting for others" : it}`,
        ),
      ),
  );

/** A reason that some containers share: their count, and the first few of them. */
export function group({ count: size, reason, options, examples, note }) {
  const rest = size - examples.length;
  return h(
    "div.group",
    { "data-key": JSON.stringify(options) },
    listLink(options, number(size)),
    h("p", h("span", { title: reason }, sentence(reason)), note),
    h(
      "p.examples",
      examples.map(containerLink),
      examples.length > 0 && rest > 0 && listLink(options, `and ${number(rest)} more`),
    ),
  );
}

export const failures = (causes, status) =>
  causes.map((it) =>
    group({
      count: it.count,
      reason: causeInWords(it),
      options: {
        status: "failed",
        ...inBatch(it, status),
        cause: it.cause,
        exit_code: it.exit_code || null,
      },
      examples: it.latest,
      note: h("small.muted", batchLink(it, status), " ", time(it.latest[0]?.finished_at)),
    }),
  );
