// The teams, with their shares, their work and their budgets.

import { href } from "./address.js";
import { budget, countColumn } from "./batches.js";
import { h } from "./dom.js";
import { filterBox, list, pageOf } from "./lists.js";
import { heading, link } from "./parts.js";
import { get } from "./requests.js";
import { dollars, number } from "./words.js";

const SORTS = {
  name: (it) => it.team,
  share: (it) => it.share ?? 0,
  waiting: (it) => it.counts.waiting ?? 0,
  running: (it) => it.counts.running ?? 0,
  failed: (it) => it.counts.failed ?? 0,
  cost: (it) => it.cost,
};

export async function teams({ options }) {
  const [{ items }, budgets] = await Promise.all([
    get("dashboard/teams"),
    get("dispatch/v1/budgets"),
  ]);
  const batchesOf = ({ team }, sort) => href("batches", "", { team, sort });
  const monthly = ({ team }) => budget(budgets.items.find((it) => it.team === team && !it.batch));
  const columns = [
    {
      title: "Team",
      sort: "name",
      cell: (it) => link(batchesOf(it), it.team || h("i", "no team")),
    },
    { title: "Share", sort: "-share", kind: "number", cell: (it) => it.share && number(it.share) },
    ...["waiting", "running", "failed"].map((name) => ({
      ...countColumn(name, ({ team }) => ({ team })),
      sort: `-${name}`,
    })),
    { title: "Budget this month", kind: "labelled", cell: monthly },
    {
      title: "Cost in all",
      sort: "-cost",
      kind: "number",
      cell: (it) => link(batchesOf(it, "-cost"), dollars(it.cost)),
    },
  ];
  const content = [
    heading("Teams"),
    h("div.controls", filterBox("Filter by name", options)),
    list(pageOf(items, options, SORTS), options, (it) => it.team, columns, "No team matches."),
  ];
  return { title: "Teams", content };
}
