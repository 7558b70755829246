// The list of instances, and one instance.

import { setBehavior } from "./actions.js";
import { h } from "./dom.js";
import { choices, filterBox, list } from "./lists.js";
import { badge, batchLink, containerLink, facts, heading, instanceLink, link } from "./parts.js";
import { panel, table } from "./parts.js";
import { href } from "./address.js";
import { bars, barsLegend, noInstances, notes } from "./pool.js";
import { get, getIfAny } from "./requests.js";
import { dollars, number, size } from "./words.js";

const BEHAVIORS = {
  run: ["Take work", "It takes work, and is shut down when it has been idle for a while."],
  hold: ["Hold", "It takes no more work, and stays until you say otherwise."],
  drain: ["Drain", "It takes no more work, and is shut down once it is empty."],
};

export async function instances({ options }) {
  const found = await get("dashboard/instances", options);
  const containers = (it) =>
    it.instance && link(href("instance", it.instance), number(it.running_container_uuids.length));
  const columns = [
    {
      title: "Id",
      sort: "name",
      cell: (it) => (it.instance ? instanceLink(it.instance) : "ordered"),
    },
    { title: "Type", sort: "type", cell: (it) => it.arvados_instance_type },
    { title: "Status", sort: "status", cell: (it) => [badge(it.condition), notes(it)] },
    { title: "Claimed", sort: "-cpu", kind: "wide", cell: bars },
    { title: "Containers", sort: "-containers", kind: "number", cell: containers },
    { title: "Price", sort: "-price", kind: "number", cell: (it) => `${dollars(it.price)}/h` },
  ];
  const counts = { ...(options.status && { [options.status]: 0 }), ...found.conditions };
  const conditions = Object.entries(counts).map(([it, count]) => [it, `${number(count)} ${it}`]);
  const whenEmpty = options.q || options.status ? "No instance matches." : noInstances(found);
  const content = [
    heading("Instances", barsLegend()),
    h(
      "div.controls",
      filterBox("Filter by id, type or address", options),
      choices("status", options, [[null, "all"], ...conditions]),
    ),
    list(found, options, (it) => it.key, columns, whenEmpty),
  ];
  return { title: "Instances", content };
}

export async function instance({ subject: id }, status) {
  const it = await getIfAny("dashboard/instance", { instance_id: id });
  if (!it)
    return { title: id, content: [heading(id), h("p", "This instance is not in the pool.")] };
  const holder = ({ container_uuid: uuid, name, daemon }) =>
    uuid ? containerLink({ uuid, name }) : `daemon ${daemon}`;
  const claims = table(it.claims, (claim) => claim.container_uuid ?? claim.daemon, [
    { title: "Name", cell: holder },
    status.standalone && {
      title: "Batch",
      cell: (claim) => claim.batch && batchLink(claim, status),
    },
    { title: "Phase", cell: (claim) => badge(claim.phase) },
    { title: "vCPUs", kind: "number", cell: (claim) => number(claim.vcpus) },
    { title: "RAM", kind: "number", cell: (claim) => size(claim.ram) },
    { title: "GPU ids", cell: (claim) => claim.gpus.join(", ") },
    { title: "Ports", cell: (claim) => claim.ports.join(", ") },
  ]);
  const behaviors = Object.entries(BEHAVIORS).map(([name, [label]]) =>
    setBehavior(it, name, label),
  );
  const content = [
    heading(id, badge(it.condition)),
    notes(it),
    !it.shutdown_reason &&
      h("p.buttons", behaviors, h("span.muted", BEHAVIORS[it.idle_behavior][1])),
    panel(
      "Details",
      bars(it),
      facts({
        Type: [...new Set([it.arvados_instance_type, it.provider_instance_type])].join(", "),
        Address: it.address,
        Price: `${dollars(it.price)} an hour`,
        Scratch:
          it.capacity.scratch && `${size(it.free.scratch)} free of ${size(it.capacity.scratch)}`,
        "Bought for": it.bought_for,
        "Probe error": it.probe_error,
      }),
    ),
    it.claims.length > 0 && panel("Runs", claims),
  ];
  return { title: id, content, state: it.condition };
}
