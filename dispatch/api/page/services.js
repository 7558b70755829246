// The list of services, and one service with its replicas.

import { href } from "./address.js";
import { h } from "./dom.js";
import { choices, filterBox, list, pageOf, teamInForce } from "./lists.js";
import { badge, containerLink, facts, heading, instanceName, link, panel } from "./parts.js";
import { get, getIfAny } from "./requests.js";
import { dollars, number, sentence } from "./words.js";

const STATES = ["running", "deploying", "degraded", "failed", "stopping"];
const SORTS = {
  name: (it) => it.name,
  team: (it) => it.team,
  status: (it) => it.state,
  ready: (it) => it.ready,
  price: (it) => it.cost_per_hour,
  cost: (it) => it.cost,
};
const REPLICA_SORTS = {
  name: (it) => it.uuid,
  version: (it) => it.version,
  status: phaseOf,
  instance: (it) => it.instance,
};

const readiness = ({ ready, wanted }) => `${number(ready)} of ${number(wanted)}`;

function phaseOf({ ready, phase }) {
  if (ready) return "ready";
  return phase === "ready" ? "unready" : phase;
}

export async function services({ options }, status) {
  const { items } = await get("dispatch/v1/services", { team: options.team });
  const to = ({ name, team }) => href("service", name, { team: status.has_teams ? team : null });
  const columns = [
    { title: "Name", sort: "name", cell: (it) => link(to(it), it.name) },
    status.has_teams && { title: "Team", sort: "team", cell: (it) => it.team },
    { title: "Status", sort: "status", cell: (it) => badge(it.state) },
    { title: "Detail", kind: "wide", cell: (it) => sentence(it.status) },
    { title: "Ready", sort: "-ready", kind: "number", cell: (it) => link(to(it), readiness(it)) },
    {
      title: "Price",
      sort: "-price",
      kind: "number",
      cell: (it) => `${dollars(it.cost_per_hour)}/h`,
    },
    { title: "Cost", sort: "-cost", kind: "number", cell: (it) => dollars(it.cost) },
  ];
  const wanted = items.filter((it) => it.state === (options.status ?? it.state));
  const whenEmpty = items.length ? "No service matches." : "No service is deployed.";
  const content = [
    heading("Services"),
    h(
      "div.controls",
      filterBox("Filter by name", options),
      choices("status", options, [[null, "all"], ...STATES.map((it) => [it, it])]),
      teamInForce(options),
    ),
    list(pageOf(wanted, options, SORTS), options, to, columns, whenEmpty),
  ];
  return { title: "Services", content };
}

export async function service({ subject: name, options }, status) {
  const path = `dispatch/v1/services/${encodeURIComponent(name)}`;
  const it = name && (await getIfAny(path, { team: options.team }));
  if (!it) return { title: name, content: [heading(name), h("p", "There is no such service.")] };
  const failure = (failed) =>
    failed && [
      `Version ${failed.version}: ${failed.reason} `,
      failed.uuid && containerLink(failed),
    ];
  const columns = [
    { title: "Replica", sort: "name", cell: containerLink },
    { title: "Version", sort: "-version", kind: "number", cell: (it) => `${it.version}` },
    { title: "Status", sort: "status", cell: (it) => badge(phaseOf(it)) },
    { title: "Detail", cell: (it) => sentence(it.status) },
    { title: "Address", cell: (it) => it.address },
    {
      title: "Instance",
      sort: "instance",
      cell: (it) => it.instance && instanceName(it.instance, status),
    },
  ];
  const replicas = pageOf([...it.replicas, ...it.stopping], options, REPLICA_SORTS);
  const content = [
    heading(name, badge(it.state)),
    it.status ? h("p.status", sentence(it.status)) : null,
    panel(
      "Details",
      facts({
        Team: it.team,
        Version: it.version,
        Ready: readiness(it),
        Price: `${dollars(it.cost_per_hour)} an hour`,
        Cost: dollars(it.cost),
        Undone: failure(it.undone),
        "Last failure": failure(it.last_failure),
      }),
    ),
    list(replicas, options, (it) => it.uuid, columns, "It has no replicas."),
  ];
  return { title: name, content };
}
